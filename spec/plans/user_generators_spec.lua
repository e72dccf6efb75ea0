-- A user's plugin can do what the built-in token generators do.
local moonshard = require "moonshard"
local process = require "spec.support.process"

local RULES = [[
dataSources:
  ds_0: {url: "postgresql://u@127.0.0.1/a"}
  ds_1: {url: "postgresql://u@127.0.0.1/b"}
plugins: [%s]
rules:
- !SHARDING
  tables:
    t:
      actualDataNodes: ds_${0..1}.t
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: MOD, props: {sharding-count: 2}}
]]

describe("a user's plugin after sharding", function()
  local folder
  setup(function() folder = process.make_folder() end)
  teardown(function() process.remove_folder(folder) end)

  -- `idle` names a built-in generator that is to do nothing.
  local function load(source, idle)
    if source then process.write_file(folder .. "/mine.lua", source) end
    local rules = process.write_file(folder .. "/rules.yaml", RULES:format(source and "mine.lua" or ""))
    local engine = assert(moonshard.load(rules))
    if idle then engine.rules.generators[idle].generate = function() end end
    return engine
  end

  local function copy_of(name)
    local source = process.read_file("lua/moonshard/plugins/tokens/" .. name .. ".lua")
    return (source:gsub('name = "' .. name .. '"', 'name = "mine", after = "sharding"'))
  end

  local function generator(body, after)
    return ('return { kind = "token_generator", name = "mine", after = %q, generate = function(ctx)\n%s end }')
      :format(after or "sharding", body)
  end

  local function units(engine, sql, ...)
    local found = {}
    for i, unit in ipairs(assert(engine:plan(sql, ...)).units) do
      found[i] = unit.source .. ": " .. unit.sql .. " " .. table.concat(unit.params, ",")
    end
    table.sort(found)
    return found
  end

  it("splits IN lists as a copy of in_split", function()
    local sql = "SELECT a FROM t WHERE id IN "
    assert.same({ "ds_0: " .. sql .. "(1, 2, 3) ", "ds_1: " .. sql .. "(1, 2, 3) " },
      units(load(nil, "in_split"), sql .. "(1, 2, 3)"))
    for _, engine in ipairs { load(copy_of "in_split", "in_split"), load(copy_of "in_split") } do
      assert.same({ "ds_0: " .. sql .. "(2) ", "ds_1: " .. sql .. "(1, 3) " }, units(engine, sql .. "(1, 2, 3)"))
      assert.same({ "ds_0: " .. sql .. "(4, 6, 8) ", "ds_1: " .. sql .. "(5) " }, units(engine, sql .. "(4, 5, 6, 8)"))
      assert.same({ "ds_0: " .. sql .. "($1) 2", "ds_1: " .. sql .. "($1) 7" }, units(engine, sql .. "($1, $2)", 7, 2))
    end
  end)

  it("splits rows as a copy of values_split", function()
    local sql = "INSERT INTO t (id) VALUES "
    assert.same({ "ds_0: " .. sql .. "(2) ", "ds_1: " .. sql .. "(1), (3) " },
      units(load(copy_of "values_split", "values_split"), sql .. "(1), (2), (3)"))
  end)

  it("edits each node's DDL", function()
    local engine = load [[return { kind = "decorator", name = "mine", after = "sharding",
      decorate_definition = function(ctx)
        local source = ctx:hole(function(_, place) return place.source end, { as = "literal", before = " DEFAULT " })
        ctx:append(ctx.statement:whole(), source)
      end }]]
    local sql = "ALTER TABLE t ADD home text"
    assert.same({ "ds_0: " .. sql .. " DEFAULT 'ds_0' ", "ds_1: " .. sql .. " DEFAULT 'ds_1' " }, units(engine, sql))
  end)

  it("is named when it edits a list wrongly", function()
    local function keeping(items)
      return generator("ctx:keep_items(ctx:key_lists()[1].list, function() return " .. items .. " end)")
    end
    for source, part in pairs {
      [keeping "{ 3 }"] = "one or more of the list's items",
      [keeping "{}"] = "one or more of the list's items",
      [keeping "'all'"] = "one or more of the list's items",
      [generator "ctx:replace_cells(ctx:key_lists()[1].list, 1, function() return print end)"] = "PostgreSQL can take",
      [generator "ctx:replace_cells(ctx:key_lists()[1].list, 2, print)"] = "mine.lua:2: the list has no column 2",
      [generator "ctx:add_cells({}, print)"] = "mine.lua:2: expected an IN, ARRAY or VALUES list",
      [generator("ctx:key_lists()", "in_split")] = 'mine.lua:2: ctx:key_lists works only with after = "sharding"',
    } do
      local _, message, sqlstate = load(source, "in_split"):plan "SELECT a FROM t WHERE id IN (1, 2, 3)"
      assert.equal("38000", sqlstate, message)
      assert.matches('"mine"', message, 1, true)
      assert.matches(part, message, 1, true)
    end
  end)
end)
