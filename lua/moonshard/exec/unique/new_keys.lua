-- Checks the existing rows across nodes when DDL gives a table a unique key. Each node has checked its own.
local any = require("moonshard.util.collections").any
local batches = require "moonshard.exec.unique.batch"
local catalog = require "moonshard.catalog"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local object_names = require "moonshard.catalog.object_names"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local new_keys = {}

local FETCH = "FETCH 5000 FROM moonshard_unique"

local function read_keys(session, item)
  local live = introspect.catalog(session.dispatcher, session.generation.rules, catalog.new())
  return unique_keys.of(item.table, live:get(item.schema, item.name))
end

local function declare(key, node)
  local texts = {}
  for i, name in ipairs(key.columns) do
    local before, after = unique_keys.as_text(key.relation.column_named[name])
    texts[i] = before .. quote.name(name) .. after
  end
  return ("DECLARE moonshard_unique NO SCROLL CURSOR FOR SELECT %s FROM %s WHERE %s"):format(table.concat(texts, ", "),
    quote.qualified(key.relation.schema, node.table), key.index.predicate or "true")
end

-- Each node's rows are looked for in the new indexes of the nodes after it.
local function check_key(session, key, nodes)
  local dispatcher = session.dispatcher
  batches.check_session(dispatcher, key, nodes[1])
  for i = 1, #nodes - 1 do
    local function run(sql) return dispatcher:run({ { source = nodes[i].source, sql = sql } })[1] end
    run(declare(key, nodes[i]))
    local rows, later = result.raw(run(FETCH)).rows, table.move(nodes, i + 1, #nodes, 1, {})
    while rows[1] do
      for _, answer in ipairs(dispatcher:run(batches.probes { key = key, rows = rows, nodes = later })) do
        local row = rows[tonumber(result.first_column(answer)[1])]
        if row then
          local message = ('could not create unique index "%s"'):format(key.name)
          local failure = errors.new(errors.sqlstate.unique_violation, message)
          failure.detail = ("Key %s is duplicated."):format(unique_keys.shown(session.generation.rules, key, row))
          failure.about = { s = key.relation.schema, t = key.table.name, n = key.name }
          error(failure, 0)
        end
      end
      rows = result.raw(run(FETCH)).rows
    end
    run "CLOSE moonshard_unique"
  end
end

local function drop_index(dispatcher, key, nodes)
  for _, node in ipairs(nodes) do
    local name = object_names.on_node(key.name, key.relation.name_forms[key.name], key.table.name, node.table)
    local sql = "DROP INDEX CONCURRENTLY IF EXISTS " .. quote.qualified(key.relation.schema, name)
    dispatcher:run_alone { source = node.source, sql = sql }
  end
end

local function is_new(key, had, retyped)
  return not had[key.name] or any(key.columns, function(name) return retyped[name] end)
end

local function check_new(session, plan, had)
  local dispatcher, item, nodes = session.dispatcher, plan.new_keys.item, {}
  for i, place in ipairs(plan.places) do nodes[i] = place[item.index] end
  for _, key in ipairs(read_keys(session, item)) do
    if key.spans_nodes and not key.of_parent and is_new(key, had, plan.new_keys.retyped) then
      local ok, failure = pcall(dispatcher.atomically, dispatcher, check_key, session, key, nodes)
      -- CREATE INDEX CONCURRENTLY has committed already.
      if not (ok or plan.transactional) then drop_index(dispatcher, key, nodes) end
      if not ok then error(failure, 0) end
    end
  end
end

---Runs DDL whose plan has `new_keys`, and checks those before it commits.
---@param route moonshard.Route
---@param run fun(route: moonshard.Route): moonshard.Cursor
---@return moonshard.Cursor
function new_keys.around(route, run)
  local session, plan = route.call.session, route.plan --[[@as moonshard.DdlPlan]]
  local had = {}
  for _, key in ipairs(read_keys(session, plan.new_keys.item)) do had[key.name] = true end
  local function run_and_check()
    local answer = run(route)
    check_new(session, plan, had)
    return answer
  end
  if not plan.transactional then return run_and_check() end
  return session.dispatcher:atomically(run_and_check)
end

return new_keys
