-- Runs `moonshard serve` for specs, on a free port of loopback.
local eventually = require("spec.support.nginx").eventually
local process = require "spec.support.process"

local serve = {}

local Server = {}
Server.__index = Server

function Server:log()
  return process.read_file(self.folder .. "/log")
end

-- Waits until the log holds a pattern, and returns its capture.
function Server:await(pattern)
  return eventually("the server logs " .. pattern, function()
    local log = self:log()
    assert(log:find(pattern) or not log:find "exit status", log)
    return log:match(pattern)
  end)
end

function Server:signal(name)
  assert(process.run({ "sh", "-c", ("kill -%s %d"):format(name, self.pid) }).status == 0)
end

function Server:stop()
  if not self:log():find "exit status" then self:signal "INT" end
  self.wait()
  process.remove_folder(self.folder)
end

-- `...` are more arguments of the command. The server is killed if this process dies.
function serve.start(rules_path, ...)
  local folder = process.make_folder()
  local script = 'exec > "$0/log" 2>&1; setpriv --pdeathsig KILL build/moonshard serve "$@" & echo "pid $!"; '
    .. 'wait $!; echo "exit status $?"'
  process.write_file(folder .. "/log", "")
  local words = { "sh", "-c", script, folder, rules_path, "--listen", "0", ... }
  for i, word in ipairs(words) do words[i] = "'" .. tostring(word):gsub("'", [['\'']]) .. "'" end
  local shell = assert(io.popen("exec setpriv --pdeathsig KILL " .. table.concat(words, " ")))
  local self = setmetatable({ folder = folder, wait = function() shell:close() end }, Server)
  self.pid, self.port = tonumber(self:await "pid (%d+)\n"), tonumber(self:await "Listening on 127.0.0.1:(%d+)\n")
  return self
end

return serve
