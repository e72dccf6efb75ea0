-- Rewrites a list of tables or indexes into the physical ones of each data source.
--   DROP TABLE t_order, t_item  ->  DROP TABLE t_order_0, t_order_1, t_item_0, t_item_1

local function first_on(objects, source)
  for _, object in ipairs(objects) do
    if object.names[source] and object.names[source][1] then return object end
  end
end

-- An object gets a hole for each name that any source has for it. A source with fewer leaves the rest empty.
-- Its first name gets two, with and without a comma, since it may or may not start a source's list.
local function add_holes(ctx, objects, object, holes)
  local function add(position, starts_list)
    holes[#holes + 1] = ctx:hole(function(_, place)
      local is_first = position == 1 and first_on(objects, place.source) == object
      return starts_list == is_first and (object.names[place.source] or {})[position] or nil
    end, { as = "name", before = (starts_list and "" or ", ") .. object.before, after = object.after, otherwise = {} })
  end
  local most = 0
  for _, names in pairs(object.names) do most = math.max(most, #names) end
  add(1, true)
  for position = 1, most do add(position, false) end
end

---@param ctx moonshard.PluginContext
local function generate(ctx)
  local objects, holes = ctx:listed_objects(), {}
  if not objects[1] then return end
  for _, object in ipairs(objects) do add_holes(ctx, objects, object, holes) end
  -- There may be more holes than a Lua call takes arguments, so they are the fallback of one that is never filled.
  local all = ctx:hole(function() end, { otherwise = holes })
  ctx:replace({ first = objects[1].span.first, last = objects[#objects].span.last }, all)
end

return { kind = "token_generator", name = "object_lists", generate = generate }
