-- Counts the queries whose plan each pushdown rule changed, and those that ran each kind of operator.
local coverage = {}

local RULE, OPERATOR = "^moonshard%.plan%.distributed%.rules%.([%w_]+)$", "^moonshard%.exec%.operators%.([%w_]+)$"

-- Most rules change a node in place. They set one of its fields, or add to a list, or do so to an input or a branch.
local function outline(node, parts)
  for name, value in pairs(node) do
    parts[#parts + 1] = ("%s %s %s"):format(name, value, type(value) == "table" and #value)
  end
  for _, input in ipairs(node.inputs or {}) do outline(input, parts) end
  for _, branch in ipairs(node.branches or {}) do outline(branch, parts) end
  return parts
end

local function fingerprint(node)
  local parts = outline(node, {})
  table.sort(parts)
  return table.concat(parts)
end

local function watch_rule(seen, name, apply)
  return function(context, node, ...)
    local before = fingerprint(node)
    local replacement = apply(context, node, ...)
    if replacement or fingerprint(node) ~= before then seen["rule " .. name] = true end
    return replacement
  end
end

-- Some rules only plan a possibility. These say what an operator that has run then did.
local DECISIONS = {
  choose = function(operator, state) return state[operator] ~= operator.inputs[1] and "sent a small side" end,
  first_match = function(operator, state) return state[operator] and "tried a few rows first" end,
  spool = function(operator, state) return operator.key_filter and state[operator.key_filter.hole] and "sent keys" end,
}

local function watch_operator(seen, name, run)
  return function(operator, call, ...)
    seen["operator " .. name] = true
    local cursors = run(operator, call, ...)
    local decision = DECISIONS[name] and DECISIONS[name](operator, call.state)
    if decision then seen[decision] = true end
    return cursors
  end
end

-- Returns the set to which names are added from now on, and a function that stops that.
function coverage.watch()
  local seen, originals = {}, {}
  local function wrap(module, field, watch, name)
    originals[#originals + 1] = { module, field, module[field] }
    module[field] = watch(seen, name, module[field])
  end
  for path, module in pairs(package.loaded) do
    if path:find(RULE) and module.apply then wrap(module, "apply", watch_rule, path:match(RULE)) end
    if path:find(OPERATOR) and module.run then wrap(module, "run", watch_operator, path:match(OPERATOR)) end
  end
  return seen, function()
    for _, original in ipairs(originals) do original[1][original[2]] = original[3] end
  end
end

return coverage
