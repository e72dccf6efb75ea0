-- Rewrites a list of tables or indexes, as in `DROP TABLE a, b`, into the physical ones of each data source.
local node_names = require "moonshard.plugins.tokens.ddl.node_names"

local function text_between(view, first, last)
  return first <= last and view.text:sub(view.tokens.start[first] + 1, view.tokens.stop[last]) or ""
end

local function first_entry_on(entries, source)
  for _, entry in ipairs(entries) do
    if entry.use.item.table.nodes_on[source] then return entry end
  end
end

-- An entry gets a hole for each node that a source may have; a source leaves those beyond its own empty.
local function add_holes(ctx, entries, entry, holes)
  local view, use, logical = ctx.statement, entry.use, entry.use.item.table
  local name_on, most = node_names.of(ctx, use), 0
  local before = text_between(view, entry.whole.first, use.span.first - 1)
  local after = text_between(view, use.span.last + 1, entry.whole.last)
  local function add(position, leads)
    holes[#holes + 1] = ctx:hole(function(_, place)
      local nodes = logical.nodes_on[place.source]
      if nodes and leads == (position == 1 and first_entry_on(entries, place.source) == entry) then
        return name_on[nodes[position]]
      end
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
    local last = entries[#entries].whole.last
    -- A call takes only so many arguments.
    ctx:replace({ first = entries[1].whole.first, last = last }, unpack(holes, 1, math.min(#holes, 4000)))
    for from = 4001, #holes, 4000 do
      ctx:append({ first = entries[1].whole.first, last = last }, unpack(holes, from, math.min(#holes, from + 3999)))
    end
  end,
}
