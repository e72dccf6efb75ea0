-- A row's hint is not stored. But if the old and the new strategy are the same apart from their targets' names, the
-- row's old target tells its new one: with `t_${value % 2}` and then `log_${value % 2}`, t_1 goes to log_1.
local index_of = require("moonshard.util.collections").index_of

local hints = {}

local function is_hint(strategy)
  return strategy ~= nil and strategy.kind == "hint"
end

local function keeps_parent(move)
  local old, new = move.old.parent_link, move.parent_link
  return not new or old ~= nil and old.parent.name:lower() == new.parent.name:lower() and old.join_key == new.join_key
    and old.parent_key == new.parent_key and keeps_parent(move.parent)
end

---@param move moonshard.ReshardMove
---@param root moonshard.ReshardMove the one at the top of its parents, or itself
---@return boolean can_follow the old node of each row tells all that the new rules take from its hint
function hints.can_follow(move, root)
  if not root.new.hinted then return true end
  for _, level in ipairs { "database", "table" } do
    local old, new = root.old[level], root.new[level]
    if is_hint(new) and not (old and old.pattern == new.pattern) then return false end
  end
  -- A child's node tells its parent's data source, and not which table has the parent there.
  return move == root or keeps_parent(move) and root.new.database ~= nil
end

---@param root moonshard.ReshardMove
---@param level "database"|"table" one whose new strategy is a hint
---@param origin moonshard.ReshardPlace of the root, or of a child
---@return string? target nil for the table of a child's parent
function hints.target(root, level, origin)
  local position = index_of(root.old[level].targets, level == "database" and origin.source or origin.name)
  return position and root.new[level].targets[position]
end

return hints
