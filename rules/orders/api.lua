-- The handlers of an orders API. The X-Customer header, which a gateway would set after a login, picks the shard.
local moonshard = require "moonshard"

moonshard.register(require "current_customer")
local engine = assert(moonshard.load(ngx.config.prefix() .. "rules.yaml", { decode = true, bigint_as_string = true }))

local api = {}

local function respond(status, body)
  ngx.status, ngx.header.content_type = status, "application/json"
  ngx.say(moonshard.json(body))
end

-- Classes 22 and 23 are bad values and broken constraints. Other messages are for the log, not for the client.
local function fail(message, sqlstate)
  if not sqlstate or sqlstate:find "^2[23]" then return respond(400, { error = message }) end
  ngx.log(ngx.ERR, message)
  return respond(503, { error = "the database is not available" })
end

local function list_orders(customer)
  local session = engine:session()
  session.vars.customer = customer
  local orders, message, sqlstate = session:query [[
    SELECT o.order_id, o.status, sum(i.quantity * p.price) AS total
    FROM t_order o JOIN t_order_item i USING (user_id, order_id) JOIN t_product p USING (product_id)
    WHERE o.user_id = current_customer() GROUP BY o.order_id, o.status ORDER BY o.order_id DESC LIMIT 20]]
  session:close()
  if not orders then return fail(message, sqlstate) end
  return respond(200, orders)
end

local function read_items()
  ngx.req.read_body()
  local items = moonshard.from_json(ngx.req.get_body_data() or "")
  if type(items) ~= "table" or not items[1] then return nil end
  for _, item in ipairs(items) do
    if type(item) ~= "table" or type(item.product) ~= "number" or type(item.quantity) ~= "number" then return nil end
  end
  return items
end

local ADD_ITEM = "INSERT INTO t_order_item (user_id, order_id, product_id, quantity) VALUES ($1, $2, $3, $4)"

local function place_order(customer)
  local items = read_items()
  if not items then return fail 'send a list such as [{"product": 1, "quantity": 2}]' end
  local id, message, sqlstate = engine:transaction(function(session)
    local id = assert(session:query("INSERT INTO t_order (user_id) VALUES ($1)", customer)).generated_keys[1]
    for _, item in ipairs(items) do
      local known = assert(session:query("SELECT FROM t_product WHERE product_id = $1", item.product))[1]
      if not known then return nil, "there is no product " .. item.product end
      assert(session:query(ADD_ITEM, customer, id, item.product, item.quantity))
    end
    return id
  end)
  if not id then return fail(message, sqlstate) end
  return respond(201, { order_id = id })
end

function api.orders()
  local customer = (ngx.var.http_x_customer or ""):match "^%d+$"
  if not customer then return fail "the X-Customer header must hold a number" end
  if ngx.req.get_method() == "POST" then return place_order(customer) end
  return list_orders(customer)
end

function api.metrics()
  ngx.header.content_type = "text/plain; version=0.0.4"
  ngx.print(engine:metrics())
end

return api
