-- Holds `require` to the layer order that docs/architecture.md describes.
local lfs = require "lfs"

-- A part may use the parts of earlier lines only. A module belongs to the longest name that it starts with, so
-- `key.` is the folder and `key` the public module.
local LAYERS = {
  "cdef version util.errors util.null util.suggest values.kinds",
  "ffi util",
  "values",
  "util.value",
  "key. registry standalone nginx catalog",
  "compat topology",
  "key sql",
  "plugin",
  "pg metrics catalog.schema_file rewrite",
  "plugins",
  "config",
  "plan",
  "route",
  "txn",
  "exec",
  "session generation",
  "admin",
  "engine",
  "moonshard",
  "sandbox server",
  "cli pgmoon",
  "lapis",
}

local layer_of = {}
for layer, parts in ipairs(LAYERS) do
  for part in parts:gmatch("%S+") do
    layer_of[part] = layer
  end
end

local function read_sources(folder, prefix, into)
  for entry in lfs.dir(folder) do
    local path = folder .. "/" .. entry
    if entry:find("%.lua$") then
      local file = assert(io.open(path))
      into[prefix .. entry:sub(1, -5)] = file:read("*a"):gsub("%-%-[^\n]*", "")
      file:close()
    elseif not entry:find("^%.") and lfs.attributes(path, "mode") == "directory" then
      read_sources(path, prefix .. entry .. ".", into)
    end
  end
  return into
end

local sources = read_sources("bindings", "moonshard.", read_sources("lua", "", {}))

local function part_of(module)
  local name = module:gsub("^moonshard%.", "")
  local second, first = name:match("^[%w_]+%.[%w_]+"), name:match("^[%w_]+")
  return layer_of[second] and second or second and layer_of[first .. "."] and first .. "." or first
end

local function required_by(module)
  return (sources[module] or ""):gmatch('require%s*%(?%s*"(moonshard[^"]*)"')
end

local function users_of(pattern)
  local parts, list = {}, {}
  for module, text in pairs(sources) do
    if text:find(pattern) then parts[part_of(module)] = true end
  end
  for part in pairs(parts) do
    list[#list + 1] = part
  end
  table.sort(list)
  return list
end

describe("the modules", function()
  it("use only the layers below their own", function()
    local faults = {}
    for module in pairs(sources) do
      local own = part_of(module)
      assert(layer_of[own], own .. " has no layer")
      for used in required_by(module) do
        local other = part_of(used)
        if other ~= own and layer_of[other] >= layer_of[own] then faults[#faults + 1] = module .. " uses " .. used end
      end
    end
    assert.same({}, faults)
  end)

  it("form no cycle", function()
    local state = {}
    local function visit(module, path)
      assert(state[module] ~= "open", path)
      if state[module] then return end
      state[module] = "open"
      for used in required_by(module) do
        visit(used, path .. " -> " .. used)
      end
      state[module] = "done"
    end
    for module in pairs(sources) do
      visit(module, module)
    end
  end)

  it("leave the C core to the bindings, and each event loop to its host", function()
    assert.same({ "ffi" }, users_of('"moonshard%.ffi%.core"'))
    assert.same({ "nginx" }, users_of("%f[%w_.]ngx%.%a+[.(]"))
    assert.same({ "standalone" }, users_of('"cqueues'))
  end)
end)
