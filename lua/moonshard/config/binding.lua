-- The bindingTables key: groups of tables whose equal keys lie on partner nodes.
local names = require "moonshard.topology.names"
local suggest = require "moonshard.util.suggest"

local binding = {}

local function target_positions(strategy)
  local position_of = {}
  for position, value in ipairs(strategy and strategy.targets or {}) do position_of[value] = position end
  return position_of
end

---Says why joining two tables node by node could lose rows.
local function difference(a, b)
  if #a.nodes ~= #b.nodes then return ("they have %d and %d nodes"):format(#a.nodes, #b.nodes) end
  local a_position, b_position = target_positions(a.table), target_positions(b.table)
  for _, level in ipairs { "database", "table" } do
    if (a[level] == nil) ~= (b[level] == nil) then return ("only one has a %s strategy"):format(level) end
  end
  for index, node in ipairs(a.nodes) do
    local partner = b.nodes[index]
    if node.source ~= partner.source or a_position[node.table] ~= b_position[partner.table] then
      return ("%s.%s would be paired with %s.%s"):format(node.source, node.table, partner.source, partner.table)
    end
  end
  if a.database and a.database.signature ~= b.database.signature then return "their database algorithms differ" end
  if a.table and a.table.pattern ~= b.table.pattern then return "their table algorithms or table suffixes differ" end
end

local function root_of(leader_of, member)
  while leader_of[member] do member = leader_of[member] end
  return member
end

---@param items { line: integer, value: string }[]
---@param sharded { name: string, spellings: { table: moonshard.Table }[]|nil }[] no spellings after a problem
---@param report moonshard.Report
function binding.apply(items, sharded, report)
  local named, known, leader_of = {}, {}, {}
  for i, member in ipairs(sharded) do named[names.fold(member.name)], known[i] = member, member.name end
  for _, item in ipairs(items) do
    local group, first = names.comma_separated(item.value), nil
    if #group == 1 then
      report:warn(item.line, '"%s" is bound to nothing; a group is one string, such as "a, b"', group[1])
    end
    for _, name in ipairs(group) do
      local member = named[names.fold(name)]
      if not member then
        report:problem(item.line, 'bindingTables: "%s" is not a sharded table%s', name, suggest.advice(name, known))
      elseif member.spellings then
        first = first or member
        local reason = difference(first.spellings[1].table, member.spellings[1].table)
        if reason then report:problem(item.line, 'cannot bind "%s" and "%s": %s', first.name, name, reason) end
        local leader, follower = root_of(leader_of, first), root_of(leader_of, member)
        if leader ~= follower then leader_of[follower] = leader end
      end
    end
  end
  for _, member in ipairs(sharded) do
    for _, spelling in ipairs(member.spellings or {}) do
      spelling.table.binding = root_of(leader_of, member).spellings[1].table
    end
  end
end

return binding
