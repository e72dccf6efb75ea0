-- Plans EXPLAIN: reads its options, and cuts out the statement inside it, which is then routed like any other.
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local resolve = require "moonshard.sql.resolve"

local explain = {}

local IS_OFF = { ["false"] = true, off = true, ["0"] = true }
local NEEDS_ANALYZE = { analyze = true, serialize = true, timing = true, wal = true }

-- PostgreSQL checks the options, when it gets them as they were typed.
local function read_options(plan, options)
  local value_of, kept = {}, { "ANALYZE false" }
  for _, option in ipairs(options or {}) do
    local name, value = option.defname, option.arg and tostring(option.arg.sval or option.arg.ival or 0) or "on"
    value_of[name] = value:lower()
    local sql = option.arg and (option.arg.sval and quote.string(value) or value) or ""
    kept[#kept + 1] = not NEEDS_ANALYZE[name] and quote.name(name) .. " " .. sql or nil
  end
  plan.analyze, plan.format = value_of.analyze and not IS_OFF[value_of.analyze], value_of.format or "text"
  plan.timing, plan.summary = not IS_OFF[value_of.timing], not IS_OFF[value_of.summary]
  plan.estimate_prefix = "EXPLAIN (" .. table.concat(kept, ", ") .. ") "
end

---@param statement moonshard.Statement
---@param node moonshard.Node
---@return moonshard.Plan
function explain.plan(statement, node)
  if not resolve.is_query(node.query) or node.query.intoClause then
    errors.refuse("EXPLAIN takes only SELECT, INSERT, UPDATE, DELETE and MERGE")
  end
  local plan, first = { kind = "explain", once = true }, statement:whole().first
  local inner = node.options and (statement.partner[first + 1] or first + #node.options) + 1 or first + 1
  read_options(plan, node.options)
  plan.prefix = statement.text:sub(statement:start_of(first) + 1, statement:stop_of(inner - 1)) .. " "
  plan.text = statement:text_of { first = inner, last = statement:whole().last }
  return plan
end

return explain
