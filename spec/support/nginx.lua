-- An nginx on loopback, from a temporary prefix, with this checkout's engine in reach. It is Debian's, unless
-- MOONSHARD_NGINX names a program that has the Lua module built in, as OpenResty's does.
local cjson = require "cjson"
local cqueues = require "cqueues"
local lfs = require "lfs"
local process = require "spec.support.process"
local socket = require "cqueues.socket"

local nginx = {}

local Server = {}
Server.__index = Server

local OTHER_PROGRAM = os.getenv("MOONSHARD_NGINX")

nginx.PROGRAM = OTHER_PROGRAM or "/usr/sbin/nginx"
nginx.LOAD_MODULES = OTHER_PROGRAM and "" or [[
load_module /usr/lib/nginx/modules/ndk_http_module.so;
load_module /usr/lib/nginx/modules/ngx_http_lua_module.so;
]]

local CONFIGURATION = nginx.LOAD_MODULES .. [==[
daemon off; pid nginx.pid; error_log error.log warn; error_log notice.log notice; worker_processes ${workers};
${main}
events { worker_connections 1024; }
http {
  access_log off;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
  lua_package_path "${path}"; lua_package_cpath "${cpath}";
  init_by_lua_block {
    cjson = require "cjson"
    ${init}
  }
  ${http}
  server {
    listen 127.0.0.1:${port};
    location = /run {
      lua_check_client_abort on; client_body_buffer_size 1m;
      content_by_lua_block {
        ngx.req.read_body()
        local call = cjson.decode(ngx.req.get_body_data())
        local fn = assert(loadstring(call.code))
        ngx.print(cjson.encode { fn(unpack(call.arguments)) })
      }
    }
    ${server}
  }
}
]==]

local LOAD_RULES = 'engine = assert(require("moonshard").load(ngx.config.prefix() .. "rules.yaml"))'

local COMMAND = ([['%s' -e error.log -p "$PWD/" -c nginx.conf </dev/null >>error.log 2>&1]]):format(nginx.PROGRAM)

-- Another nginx gets only this checkout's folders, so that it loads its own resty.core and cjson.
local function absolute(search_path)
  local entries, root = {}, lfs.currentdir() .. "/"
  for entry in search_path:gmatch "[^;]+" do
    local path = entry:sub(1, 1) == "/" and entry or root .. entry
    if not OTHER_PROGRAM or path:sub(1, #root) == root then entries[#entries + 1] = path end
  end
  return table.concat(entries, ";") .. (OTHER_PROGRAM and ";;" or "")
end

function nginx.free_port()
  local listener = assert(socket.listen("127.0.0.1", 0):listen())
  local port = select(3, listener:localname())
  listener:close()
  return port
end

-- Calls a function until it returns something, and returns that. Raises after 30 seconds.
function nginx.eventually(what, fn)
  local deadline = cqueues.monotime() + 30
  repeat
    local outcome = fn()
    if outcome then return outcome end
    cqueues.sleep(0.02)
  until cqueues.monotime() > deadline
  error("this never happened: " .. what, 2)
end

-- options.rules    YAML text, which init_by_lua loads into the global `engine`
-- options.files    more files for the prefix, by name
-- options.init     Lua for init_by_lua, after that
-- options.main, options.http, options.server   directives for those levels
-- options.path, options.cpath   where the engine is, if not in this checkout
-- options.workers  1 by default
function nginx.start(options)
  local self = setmetatable({ folder = process.make_folder(), port = nginx.free_port() }, Server)
  self.workers = options.workers or 1
  process.run { "chmod", "755", self.folder }
  for name, text in pairs(options.files or {}) do process.write_file(self.folder .. "/" .. name, text) end
  if options.rules then process.write_file(self.folder .. "/rules.yaml", options.rules) end
  process.write_file(self.folder .. "/nginx.conf", (CONFIGURATION:gsub("%${(%a+)}", {
    workers = self.workers, port = self.port,
    path = options.path or absolute(package.path), cpath = options.cpath or absolute(package.cpath),
    init = (options.rules and LOAD_RULES or "") .. "\n" .. (options.init or ""),
    main = options.main or "", http = options.http or "", server = options.server or "",
  })))
  for _, name in ipairs { "error.log", "notice.log" } do process.write_file(self.folder .. "/" .. name, "") end
  self.stop = process.supervise(self.folder, COMMAND)
  local started, failure = pcall(nginx.eventually, "nginx started", function()
    local log = self:log()
    assert(not log:find("%[emerg%]") and not log:find("init_by_lua error"), log)
    -- The pid file comes sooner, while the master can still miss a signal.
    return self:notices("start worker process %d") >= self.workers
  end)
  if started then return self end
  self:stop()
  error(failure, 0)
end

function Server:url(path)
  return ("http://127.0.0.1:%d%s"):format(self.port, path)
end

function Server:log()
  return process.read_file(self.folder .. "/error.log")
end

-- How often nginx has logged this.
function Server:notices(pattern)
  return select(2, process.read_file(self.folder .. "/notice.log"):gsub(pattern, ""))
end

function Server:master()
  return tonumber(process.read_file(self.folder .. "/nginx.pid"))
end

local Exchange = {}
Exchange.__index = Exchange

-- Returns the body and the status; nothing if nginx hung up without a response.
function Exchange:response()
  local text = self.socket:xread("*a", "b", 60) or ""
  self.socket:close()
  return text:match("\r\n\r\n(.*)"), tonumber(text:match("^HTTP/%S+ (%d+)"))
end

-- What the function given to `begin` returned, by way of JSON.
function Exchange:results()
  local body, status = self:response()
  if status ~= 200 then error(("status %s\n%s"):format(status, self.server:log():sub(-2000)), 2) end
  local results = cjson.decode(body)
  return unpack(results, 1, #results)
end

function Exchange:abort()
  self.socket:close()
end

-- Sends a request, and returns its exchange without waiting.
function Server:send(path, body)
  local connection = assert(socket.connect("127.0.0.1", self.port))
  local head = ("%s %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n"):format(body and "POST" or "GET", path, #(body or ""))
  assert(connection:xwrite(head .. (body or ""), "bn"))
  return setmetatable({ socket = connection, server = self }, Exchange)
end

function Server:get(path)
  return self:send(path):response()
end

-- Starts a function in a request of its own. It must have no upvalues, and its arguments travel as JSON.
function Server:begin(fn, ...)
  assert(not debug.getupvalue(fn, 1), "the function has an upvalue")
  return self:send("/run", cjson.encode { code = string.dump(fn), arguments = { ... } })
end

function Server:run(fn, ...)
  return self:begin(fn, ...):results()
end

-- Returns once only new workers take requests.
function Server:reload()
  local function retired() return self:notices("gracefully shutting down") end
  local before = retired()
  assert(process.run({ "kill", "-HUP", self:master() }).status == 0)
  nginx.eventually("nginx reloaded", function() return retired() >= before + self.workers end)
end

return nginx
