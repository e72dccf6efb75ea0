-- Keeps spec/unit free of servers. A spec that needs one belongs in spec/integration or spec/nginx.
local lfs = require "lfs"
local process = require "spec.support.process"

local STARTS_A_SERVER = { '"moonshard%.sandbox%.postgres"', '"moonshard%.sandbox%.shards"', '"spec%.support%.nginx"' }

local function needs_server(path, seen)
  if seen[path] then return false end
  seen[path] = true
  local text = process.read_file(path)
  for _, pattern in ipairs(STARTS_A_SERVER) do
    if text:find(pattern) then return true end
  end
  for module in text:gmatch 'require%s*%(?"(spec%.[%w_.]+)"' do
    if needs_server(module:gsub("%.", "/") .. ".lua", seen) then return true end
  end
  return false
end

describe("the unit specs", function()
  it("load nothing that starts a server", function()
    assert.is_true(needs_server("spec/integration/engine_spec.lua", {}))
    for name in lfs.dir "spec/unit" do
      if name:find "%.lua$" then assert.is_false(needs_server("spec/unit/" .. name, {}), name) end
    end
  end)
end)
