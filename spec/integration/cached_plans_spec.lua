-- All calls of one shape share a cached plan, so none may write to it.
local Cache = require "moonshard.util.cache"
local clone = require "table.clone"
local process = require "spec.support.process"
local world = require "spec.support.world"

local function walk(value, path, found)
  if type(value) ~= "table" or found[value] then return found end
  found[value] = { path = path, copy = clone(value) }
  for key, child in next, value do
    walk(key, path .. ".<key>", found)
    walk(child, path .. "." .. tostring(key), found)
  end
  return found
end

-- A plan points into the rules and the schema cache, which do change: a table's entry notes when it was last checked.
local function changes(snapshot, plans, rules)
  local shared, list = walk(rules, "rules", {}), {}
  for _, plan in ipairs(plans) do
    for _, use in ipairs(plan.uses or {}) do walk(use.relation, "relation", shared) end
    for _, code in ipairs(plan.stored_code or {}) do walk(code, "code", shared) end
  end
  for now, before in pairs(snapshot) do
    for _, side in ipairs(shared[now] and {} or { now, before.copy }) do
      for key in next, side do
        local is_cache_key = key == "key" and now.kind and now.bytes
        if rawget(now, key) ~= rawget(before.copy, key) and not is_cache_key then
          list[#list + 1] = before.path .. "." .. tostring(key)
        end
      end
    end
  end
  return list
end

local function golden_statements(name, into)
  for paragraph in (process.read_file(("spec/plans/golden/%s.txt"):format(name)) .. "\n"):gmatch("([^\n].-)\n\n") do
    into[#into + 1] = { (paragraph:match("[^\n]+")) }
  end
  return into
end

local CASES = {
  ["reads and writes"] = {
    world = { setup = require "spec.fixtures.rows" },
    statements = golden_statements("writes", golden_statements("reads", {
      { "SELECT name FROM customer WHERE id = $1", 1 },
      { "SELECT lower(name) FROM customer WHERE id = $1::int", 2 },
      { "SELECT count(*) FROM customer a JOIN customer b USING (name) WHERE a.id > $1 AND b.id > $1", 1 },
      { "UPDATE customer SET name = $1 WHERE name = $1 AND id IN (SELECT customer_id FROM visit)", "a" },
    })),
    kinds = { "scatter", "spool", "finish", "limit", "insert", "modify", "broadcast", "insert_select", "modifying_cte",
      "move_rows" },
  },
  ["child tables"] = {
    world = { rules = "spec/fixtures/family/rules.yaml" },
    statements = golden_statements("children", {}),
    kinds = { "lookup", "parent_check" },
  },
}

describe("cached plans are as they were filed, after", function()
  for name, case in pairs(CASES) do
    it(name, function()
      local w, snapshot, plans, put = world.new(case.world), {}, {}, Cache.put
      finally(function()
        Cache.put = put
        w:close()
      end)
      function Cache.put(cache, key, entry)
        if entry.kind then plans[#plans + 1], snapshot = entry, walk(entry, entry.kind .. " plan", snapshot) end
        return put(cache, key, entry)
      end
      local succeeded = 0
      for _ = 1, 2 do
        for _, statement in ipairs(case.statements) do
          assert(w.session:raw("BEGIN"))
          if w.session:query(unpack(statement)) then succeeded = succeeded + 1 end
          assert(w.session:raw("ROLLBACK"))
        end
      end
      local rules, kinds = w.session.generation.rules, {}
      assert.same({}, changes(snapshot, plans, rules))

      assert.is_true(succeeded > #case.statements, succeeded .. " statements succeeded")
      for each in pairs(snapshot) do
        if rawget(each, "inputs") and each.kind then kinds[each.kind] = each end
      end
      for _, kind in ipairs(case.kinds) do assert.truthy(kinds[kind], kind) end
      kinds[case.kinds[1]].written_by_a_call = true
      assert.equal(1, #changes(snapshot, plans, rules))
    end)
  end
end)
