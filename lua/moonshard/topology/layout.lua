-- Builds a logical table from the places where its rows live, indexed for the router.
local layout = {}

---@class moonshard.DataNode
---@field alone? moonshard.DataNode[] the cached result of `layout.alone`
---@field source string
---@field table string the physical name
---@field index integer in its table's `nodes`
---@field dynamic? boolean the rules do not list it, so it counts only while it exists
---@field absent? boolean of a dynamic node: it was missing at the last look
---@field quoted? string the physical name as SQL, once the router has written it

---@class moonshard.Table
---@field name string
---@field schema? string set when the rule names one
---@field kind "sharded"|"broadcast"|"single"
---@field implicit? boolean no rule names it
---@field nodes moonshard.DataNode[]
---@field sources string[]
---@field nodes_on table<string, moonshard.DataNode[]> by source
---@field nodes_named table<string, moonshard.DataNode[]> by physical name
---@field node_at table<string, table<string, moonshard.DataNode>> by source, then physical name
---@field database? moonshard.Strategy
---@field table? moonshard.Strategy
---@field hinted? boolean one of those is a hint strategy
---@field dynamic? moonshard.DynamicNodes it may have more nodes than the rules list
---@field parent_link? moonshard.ParentLink of a child table: a sharded one with one node on each source
---@field child_links? moonshard.ParentLink[] the children that look this table's rows up
---@field placement? moonshard.Placement kept by `placement.of`
---@field lookup_indexes? moonshard.LookupIndex[]
---@field reaches_lookup_index? boolean a write to it may change a table that has one
---@field requires_key? boolean a statement must give its sharding key
---@field unique_per_node? boolean its unique keys are not checked across nodes
---@field binding table shared by the tables of one binding group
---@field key? { column: string, generator: { epoch?: integer, next: fun(): any }, generator_name: string }
---@field key_definition? moonshard.Definition of that generator

---@alias moonshard.NodeName { source: string, table: string }

---@param logical moonshard.Table
---@param source string
---@param physical string
---@return moonshard.DataNode
function layout.add_node(logical, source, physical)
  local node = { source = source, table = physical, index = #logical.nodes + 1 }
  if not logical.nodes_on[source] then
    table.insert(logical.sources, source)
    logical.nodes_on[source], logical.node_at[source] = {}, {}
  end
  logical.nodes_named[physical] = logical.nodes_named[physical] or {}
  table.insert(logical.nodes_on[source], node)
  table.insert(logical.nodes_named[physical], node)
  logical.nodes[node.index], logical.node_at[source][physical] = node, node
  return node
end

---A list of just this node. It is made on first use, and shared from then on, so that a point allocates none.
---@param node moonshard.DataNode
---@return moonshard.DataNode[] nodes not to be changed
function layout.alone(node)
  if not node.alone then node.alone = { node } end
  return node.alone
end

---@param kind "sharded"|"broadcast"|"single"
---@param schema string|nil
---@param name string
---@param places moonshard.NodeName[]
---@param spell fun(name: string): string
---@return moonshard.Table
function layout.build(kind, schema, name, places, spell)
  local built = {
    kind = kind, schema = schema and spell(schema), name = spell(name),
    nodes = {}, sources = {}, nodes_on = {}, nodes_named = {}, node_at = {},
  }
  for _, place in ipairs(places) do layout.add_node(built, place.source, spell(place.table)) end
  built.binding = built
  return built
end

---One table of that name on each source.
---@param sources string[]
---@param name string
---@return moonshard.NodeName[]
function layout.everywhere(sources, name)
  local places = {}
  for i, source in ipairs(sources) do places[i] = { source = source, table = name } end
  return places
end

---@param places moonshard.NodeName[]
---@param field "source"|"table"
---@return string[] values in order of first appearance
function layout.distinct(places, field)
  local values, seen = {}, {}
  for _, place in ipairs(places) do
    if not seen[place[field]] then seen[place[field]], values[#values + 1] = true, place[field] end
  end
  return values
end

return layout
