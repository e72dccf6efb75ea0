local cqueues = require "cqueues"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"
local socket = require "cqueues.socket"

local function header(type, size)
  return type .. string.char(0, math.floor(size / 65536), math.floor(size / 256) % 256, size % 256)
end

local function message(type, body)
  return header(type, #body + 4) .. body
end

local GREETING = message("R", "\0\0\0\0") .. message("S", "client_encoding\0UTF8\0")
  .. message("S", "standard_conforming_strings\0on\0") .. message("Z", "I")
local COLUMN = message("T", "\0\1x\0" .. ("\0"):rep(18))
local FILLER = ("x"):rep(5 * 2 ^ 20)

local CASES = {
  { "hangs up inside a header", "08006", COLUMN .. "D\0\0", hangs_up = true },
  { "hangs up inside a row", "08006", COLUMN .. header("D", 100) .. "\0\1", hangs_up = true },
  { "stalls inside a row", "57014", COLUMN .. header("D", 100) .. "\0\1", timeout = 200 },
  { "sends a negative length", "08P01", "D\255\255\255\255" },
  { "sends a length below its own size", "08P01", header("T", 3) },
  { "sends an unknown type", "08P01", message("?", "") },
  { "sends a tag without its end", "08P01", COLUMN .. message("C", "SELECT 1") },
  { "sends an oversized row", "54000", COLUMN .. "D\63\0\0\0" .. FILLER },
  { "sends notices without end", "54000", message("N", FILLER:sub(1, 1000)):rep(5000) },
}

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://u@127.0.0.1:%d/d?sslmode=disable"}
props: {max-result-bytes: 4MB, statement-timeout-milliseconds: %d}
]]

local function query(path)
  local engine = assert(require("moonshard").load(path))
  local _, _, sqlstate = engine:query "SELECT 1"
  engine:close()
  return sqlstate
end

local function serve(listener, case)
  local client = assert(listener:accept())
  client:setmode("b", "bn")
  client:onerror(function(_, _, code) return code end)
  for _, answer in ipairs { GREETING, case[3] } do
    client:read(-65536)
    client:write(answer)
  end
  if not case.hangs_up then client:read "*a" end
  client:close()
end

describe("a server that", function()
  local server
  setup(function() server = nginx.start {} end)
  teardown(function() server:stop() end)

  local function outcome(case, run)
    local listener, controller = assert(socket.listen("127.0.0.1", 0):listen()), cqueues.new()
    local rules = RULES:format(select(3, listener:localname()), case.timeout or 0)
    local path, sqlstate = process.write_file(server.folder .. "/bad.yaml", rules), nil
    controller:wrap(serve, listener, case)
    controller:wrap(function() sqlstate = run(path) end)
    assert(controller:loop(20))
    listener:close()
    assert(controller:empty(), "the connection was left open")
    return sqlstate
  end

  for _, case in ipairs(CASES) do
    it(case[1] .. " costs one connection and one error on both hosts", function()
      assert.equal(case[2], outcome(case, query))
      assert.equal(case[2], outcome(case, function(path) return server:run(query, path) end))
    end)
  end
end)
