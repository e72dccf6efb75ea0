-- Rewrites a list of tables or indexes, as in `DROP TABLE a, b`, into the physical ones of each data source.
local node_names = require "moonshard.plugins.tokens.ddl.node_names"

local function first_entry_on(entries, source)
  for _, entry in ipairs(entries) do
    if entry.use.item.table.nodes_on[source] then return entry end
  end
end

-- An entry gets a hole for each node that a source may have; a source leaves those beyond its own empty.
local function add_holes(ctx, entries, entry, holes)
  local view, use, logical = ctx.statement, entry.use, entry.use.item.table
  local name_on, most = node_names.of(ctx, use), 0
  local before = view.text:sub(view:start_of(entry.whole.first) + 1, view:start_of(use.span.first))
  local after = view.text:sub(view:stop_of(use.span.last) + 1, view:stop_of(entry.whole.last))
  local function add(position, leads)
    holes[#holes + 1] = ctx:hole(function(_, place)
      local nodes = logical.nodes_on[place.source]
      local node = nodes and nodes[position]
      local is_first = position == 1 and first_entry_on(entries, place.source) == entry
      if node and use.item.exists(node) and leads == is_first then return name_on[node] end
    end, { as = "name", before = (leads and "" or ", ") .. before, after = after, otherwise = {} })
  end
  for _, source in ipairs(logical.sources) do most = math.max(most, #logical.nodes_on[source]) end
  add(1, true)
  for position = 1, most do add(position, false) end
end

return {
  kind = "token_generator",
  name = "object_lists",
  generate = function(ctx)
    local entries, holes = ctx.facts.object_list, {}
    if not entries then return end
    for _, entry in ipairs(entries) do add_holes(ctx, entries, entry, holes) end
    -- There may be more holes than a call takes arguments, so they are the fallback of one that is never filled.
    local all = ctx:hole(function() end, { otherwise = holes })
    ctx:replace({ first = entries[1].whole.first, last = entries[#entries].whole.last }, all)
  end,
}
