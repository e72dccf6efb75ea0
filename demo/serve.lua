-- `make serve`: runs the orders API in nginx, on loopback and on a throwaway PostgreSQL, until nginx ends.
local directory = require "moonshard.ffi.directory"
local throwaway = dofile((arg[0]:gsub("[^/]*$", "throwaway.lua", 1)))

local port = assert(arg[1] and arg[1]:match "^%d+$", "give the port to listen on")

local server, engine = throwaway.start()
assert(engine:query("INSERT INTO t_product VALUES (1, 'kettle', 39.90), (2, 'teapot', 24.50)"))
engine:close()

throwaway.copy(server, "api.lua")
throwaway.copy(server, "current_customer.lua")
throwaway.copy(server, "nginx.conf", function(text)
  local root = directory.current()
  return (text:gsub(":8080", ":" .. port):gsub("/usr/local/[^;]+", {
    ["/usr/local/share/lua/5.1/?.lua"] = ("%s/lua/?.lua;%s/build/lua/?.lua"):format(root, root),
    ["/usr/local/lib/lua/5.1/?.so"] = root .. "/build/lib/?.so",
  }))
end)

print((([[
Serving on URL until you press Ctrl-C. Try:
  curl URL/orders -H 'X-Customer: 7' -d '[{"product": 1, "quantity": 2}]'
  curl URL/orders -H 'X-Customer: 7'
  curl URL/metrics]]):gsub("URL", "http://127.0.0.1:" .. port)))
io.stdout:flush()

local prefix = server.directory:gsub("'", [['\'']])
-- setpriv has nginx stop with this process, also if that is killed.
local status = os.execute(("exec setpriv --pdeathsig TERM /usr/sbin/nginx -e stderr -p '%s/' -c nginx.conf")
  :format(prefix))
server:stop()
os.exit(status == 0 or status == true)
