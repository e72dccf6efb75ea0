-- Finds what a statement's function calls may do besides giving a value.
local errors = require "moonshard.util.errors"
local tree = require "moonshard.sql.tree"

local effects = {}

local REFUSED = {
  set_config = "%s is supported only in a SELECT of nothing else, with no FROM: use that, or SET",
  setseed = "%s would stay on a pooled connection",
}
local HARMLESS = { clock_timestamp = true, currval = true, gen_random_uuid = true, lastval = true, pg_sleep = true,
  random = true, timeofday = true }

---Refuses the built-in functions whose effect outlasts a transaction.
---@param statement moonshard.Statement
---@param catalog moonshard.Catalog
---@return true? may_write it calls a volatile function
---@return true? leaves_session_state one of those is the user's, and so could change its connection in any way
function effects.of(statement, catalog)
  local may_write, leaves_session_state
  tree.walk(statement.root, function(node)
    if node.tag ~= "FuncCall" then return end
    local builtin = tree.builtin_name(node.funcname)
    if REFUSED[builtin] then errors.refuse(REFUSED[builtin], builtin) end
    local name = node.funcname[#node.funcname].sval
    local routine = catalog:routine(name)
    if routine and routine.volatile and not (routine.builtin and HARMLESS[name]) then
      may_write, leaves_session_state = true, leaves_session_state or not routine.builtin or nil
    end
  end)
  return may_write, leaves_session_state
end

return effects
