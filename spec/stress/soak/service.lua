-- The soak's request handlers. Each answers "KIND TOKEN OUTCOME ...": the token of its request, then "ok" and
-- what the databases said, or a SQLSTATE.
local service = {}

local engine
local handlers = {}

function service.load(path)
  engine = assert(require("moonshard").load(path))
end

local function failure(message, sqlstate)
  return sqlstate or "bug", message
end

local ECHO = "SELECT $1::text AS token, current_setting('application_name') AS setting, count(*) AS uncommitted "
  .. "FROM item WHERE owner = $2 AND id < 0"

-- Whatever another request left on the connection would show in `setting` or `uncommitted`.
function handlers.read(token)
  local rows, message, sqlstate = engine:query(ECHO, token, token % 2)
  if not rows then return failure(message, sqlstate) end
  return rows[1].setting == "moonshard" and rows[1].uncommitted == 0 and "ok" or "inherited", rows[1].token
end

function handlers.merge(token)
  local rows, message, sqlstate = engine:query("SELECT $1::text AS token FROM item WHERE id = 0 ORDER BY owner", token)
  if not rows then return failure(message, sqlstate) end
  return #rows == 2 and rows[1].token == rows[2].token and "ok" or "mixed", rows[1].token
end

function handlers.write(token)
  local rows, message, sqlstate = engine:query(
    "INSERT INTO item (owner, note) VALUES (0, $1), (1, $1) RETURNING note", token)
  if not rows then return failure(message, sqlstate) end
  return "ok", rows[1].note, rows.generated_keys[1], rows.generated_keys[2]
end

local function begin_and_dirty(token)
  local session = engine:session()
  local rows, message, sqlstate = session:query(("BEGIN; SET application_name = 'request %s'"):format(token))
  if rows then
    rows, message, sqlstate = session:query("INSERT INTO item VALUES ($1, $2, $3) RETURNING note",
      -token, token % 2, token)
  end
  return session, rows, message, sqlstate
end

function handlers.forget(token)
  local _, rows, message, sqlstate = begin_and_dirty(token)
  if not rows then return failure(message, sqlstate) end
  return "ok", rows[1].note
end

local SLOW = "SELECT $1::text AS token, pg_sleep(60) FROM item WHERE owner = $2 AND id = 0"

local function expect_timeout(token, rows, message, sqlstate)
  if rows then return "mixed", rows[1].token end
  if sqlstate == "57014" then return "ok", token end
  return failure(message, sqlstate)
end

function handlers.timeout(token)
  return expect_timeout(token, engine:query(SLOW, token, token % 2))
end

function handlers.kill(token)
  local thread = ngx.thread.spawn(function() engine:query(SLOW, token, token % 2) end)
  ngx.sleep(0.001 + token % 100 / 1000)
  ngx.thread.kill(thread)
  return "ok", token
end

-- Its client hangs up first.
function handlers.abort(token)
  local session = begin_and_dirty(token)
  return expect_timeout(token, session:query(SLOW, token, token % 2))
end

local function resident_kilobytes()
  local file = assert(io.open("/proc/self/status"))
  local text = file:read("*a")
  file:close()
  return text:match("VmRSS:%s*(%d+)")
end

function handlers.usage()
  -- Compiled traces count as heap, and pile up for minutes before they reach their bound.
  jit.flush()
  -- The second pass frees what finalizers let go.
  collectgarbage()
  collectgarbage()
  local named = engine.pools.named
  return "ok", ngx.worker.pid(), math.floor(collectgarbage("count")), resident_kilobytes(),
    named.ds_0.in_use + named.ds_1.in_use
end

function service.serve()
  local kind, token = ngx.var.uri:match("^/soak/(%a+)/(%d+)$")
  local body = table.concat({ kind, token, handlers[kind](token) }, " ")
  ngx.header.content_length = #body
  ngx.print(body)
end

return service
