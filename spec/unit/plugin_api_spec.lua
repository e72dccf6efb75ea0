-- Holds the built-in plugins and the examples to the API that the manual describes.
local Context = require "moonshard.rewrite.context"
local lfs = require "lfs"
local plugin = require "moonshard.plugin"
local read_file = require("spec.support.process").read_file

local PAGES = { "plugins", "plugin-api", "plugin-columns", "plugin-helpers", "algorithms", "keys" }
local PUBLIC_MODULES = { ["moonshard.plugin"] = true, ["moonshard.key"] = true }
local APPLICATION_MODULES = { moonshard = true, ["moonshard.lapis"] = true }

local function set_of(words)
  local set = {}
  for word in words:gmatch "%S+" do set[word] = true end
  return set
end

-- The fields of libpg_query's nodes that plugins read, and that some object of the engine happens to have too.
local PARSE_TREE = set_of "actions agg_filter alias all arg args constraints fields op over sval typeName val view"

local function files_under(folder, found)
  for entry in lfs.dir(folder) do
    local path = folder .. "/" .. entry
    if entry:find "%.lua$" then
      found[path] = read_file(path)
    elseif not entry:find "^%." and lfs.attributes(path, "mode") == "directory" then
      files_under(path, found)
    end
  end
  return found
end

-- Drops the comments and empties the strings.
local function code_of(text)
  local parts, i = {}, 1
  while true do
    local at, _, mark = text:find("([\"'%-%[])", i)
    if not at then return table.concat(parts) .. text:sub(i) end
    local stop = at
    if mark == '"' or mark == "'" then
      repeat
        stop = assert(text:find("[\\" .. mark .. "]", stop + (text:sub(stop, stop) == "\\" and 2 or 1)))
      until text:sub(stop, stop) == mark
    else
      stop = select(2, text:find(mark == "-" and "^%-%-%[%[.-%]%]" or "^%[(=*)%[.-%]%1%]", at))
        or select(2, text:find("^%-%-[^\n]*", at)) or at
    end
    parts[#parts + 1], i = text:sub(i, at - 1) .. (stop == at and mark or " "), stop + 1
  end
end

local function add_matches(set, text, ...)
  for _, pattern in ipairs { ... } do
    for name in text:gmatch(pattern) do set[name] = true end
  end
  return set
end

-- The names that code gives to fields and methods.
local function add_defined(set, code)
  return add_matches(set, code, "[{,]%s*([%a_][%w_]*) = ", "function [%w_.]+[.:]([%w_]+)", "%.([%w_]+) = ",
    "%.([%w_]+), [%w_., ]* = ")
end

local manual, documented = {}, {}
for i, page in ipairs(PAGES) do
  manual[i] = read_file("docs/" .. page .. ".md"):gsub("```.-```", "")
  for quoted in manual[i]:gmatch "`([^`]+)`" do add_matches(documented, quoted, "[%a_][%w_]*") end
end
manual = table.concat(manual)

local plugins, engine_names = files_under("lua/moonshard/plugins", {}), {}
for path, text in pairs(files_under("lua/moonshard", {})) do
  if not plugins[path] then add_defined(add_matches(engine_names, text, "%-%-%-@field ([%w_]+)"), code_of(text)) end
end

local function modules_of(text)
  return (text:gsub("%-%-[^\n]*", "")):gmatch "require%s*%(?%s*[\"'](moonshard[^\"']*)"
end

local LIBRARIES = set_of "string table math os io bit ffi coroutine debug package ngx cjson"

-- Lists what some files use of the engine without the manual's word. A field counts as the engine's if the engine
-- defines one of that name and the files themselves do not.
local function faults_in(files, allowed)
  local faults, own = {}, {}
  for _, text in pairs(files) do add_defined(own, code_of(text)) end
  for path, text in pairs(files) do
    local code, found = code_of(text):gsub("%.%.", " "), {}
    for module in modules_of(text) do
      if not (PUBLIC_MODULES[module] or module:find(allowed)) then found[module] = true end
    end
    for name in code:gmatch "%f[%w_]ctx[.:]([%w_]+)" do
      if not manual:find("`ctx[.:]" .. name .. "%f[^%w_]") then found["ctx." .. name] = true end
    end
    for name in code:gmatch "%f[%w_.]call%.([%w_]+)" do
      if name ~= "vars" then found["call." .. name] = true end
    end
    for at, mark, name in code:gmatch "()([.:])([%a_][%w_]*)" do
      local owner = code:sub(math.max(at - 12, 1), at - 1):match "[%w_.]*$"
      local is_lua = LIBRARIES[owner] or mark == ":" and string[name]
      if engine_names[name] and not (documented[name] or own[name] or PARSE_TREE[name] or is_lua) then
        found[mark .. name] = true
      end
    end
    for name in pairs(found) do faults[#faults + 1] = path .. ": " .. name end
  end
  table.sort(faults)
  return faults
end

describe("the plugin API", function()
  it("is all that the built-in plugins use", function()
    assert.same({}, faults_in(plugins, "^moonshard%.plugins%."))
  end)

  it("is all that the examples use, besides the engine's public module", function()
    local examples = files_under("rules", {})
    assert.truthy(next(examples))
    for path, text in pairs(examples) do
      if text:find 'require "moonshard"' or path:find "^rules/lapis/" then -- an application, which is no plugin
        for module in modules_of(text) do assert(APPLICATION_MODULES[module] or PUBLIC_MODULES[module], module) end
      else
        assert.same({}, faults_in({ [path] = text }, "^$"))
      end
    end
  end)

  it("is enforced: an internal module, method or field is found", function()
    local text = [[
      local tree = require "moonshard.sql.tree" -- ctx.catalog in a comment does no harm
      return function(ctx, call, item)
        return ctx.facts, call.session, item.parent_link, ctx.statement:pin(1), ".slots"
      end
    ]]
    local found = table.concat(faults_in({ p = text }, "^$"), " "):gsub("p: ", "")
    assert.equal(".facts .parent_link .session :pin call.session ctx.facts moonshard.sql.tree", found)
  end)

  it("gives plugins a context with exactly the documented members", function()
    local members, described = {}, add_matches({}, manual, "`ctx[.:]([%w_]+)")
    Context.new({}):run({ name = "probe" }, function(ctx)
      for _, holder in ipairs { ctx, getmetatable(ctx).__index } do
        for name in pairs(holder) do members[name] = type(name) == "string" or nil end
      end
    end)
    assert.same(described, members)
  end)

  it("exports from moonshard.plugin exactly the documented names", function()
    local exported = {}
    for name in pairs(plugin) do exported[name] = true end
    assert.same(add_matches({}, manual, "`plugin%.([%w_]+)"), exported)
  end)
end)
