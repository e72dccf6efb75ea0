-- What the generator knows of the fixture's tables: types, keys, and the values worth comparing a column with.
local model = {}

-- Columns of one domain hold like values, so a join on them finds rows.
local function column(name, type, domain, key)
  return { name = name, type = type, domain = domain or type, key = key }
end

model.column = column

local customer_key, sale_key = column("customer_id", "int", "customer", true), column("sale_id", "int", "sale", true)
local state, town = column("state", "text", "state"), column("town", "text", "town")

model.tables = {
  { name = "customer", primary = "id", weight = 3, related = true,
    column("id", "int", "customer", true), column("name", "text"), town, column("since", "date") },
  { name = "sale", primary = "sale_id", weight = 5, related = true,
    sale_key, customer_key, state, column("total", "numeric"), column("units", "int"), column("made", "timestamptz") },
  { name = "line", primary = "line_id", weight = 3, related = true,
    column("line_id", "int", "line"), sale_key, customer_key, column("sku", "text", "sku"), column("n", "int") },
  { name = "visit", weight = 2,
    column("at", "timestamp", nil, true), column("customer_id", "int", "customer"), column("score", "real") },
  { name = "word", primary = "word", weight = 2,
    column("word", "text", "word", true), column("uses", "int"), column("places", "array") },
  { name = "state", primary = "state", weight = 2, related = true, state, column("label", "text") },
  { name = "town", primary = "town", weight = 1, town, column("country", "text") },
}

model.casts = { int = "bigint", array = "int[]" }

-- Values that no row need hold: the edges of shards, and keys that have no shard.
local STRANGERS = {
  int = { "0", "1", "2", "-1" },
  customer = { "0", "999", "-3" },
  account = { "0", "999", "-3", "3000000000" },
  sale = { "0", "9999", "3000000000" },
  text = { "", "it's" },
  word = { "absent" },
  bool = { "true", "false" },
  timestamp = { "2024-02-01", "2024-03-01 00:00:00", "2024-01-31 23:59:59.999999", "2023-12-31", "2024-04-01" },
}

-- Returns each table's row count, each domain's values, and the tables to pick from, each as often as its weight.
-- `ask` runs SQL on the reference and returns its rows.
function model.survey(ask, tables)
  local sizes, values, weighted = {}, {}, {}
  for domain, list in pairs(STRANGERS) do values[domain] = { unpack(list) } end
  for _, source in ipairs(tables or model.tables) do
    for _ = 1, source.weight do weighted[#weighted + 1] = source end
    sizes[source.name] = tonumber(ask("SELECT count(*) FROM " .. source.name)[1][1])
    for _, each in ipairs(source) do
      local list = values[each.domain] or {}
      values[each.domain] = list
      local sql = ("SELECT t.@ FROM %s t WHERE t.@ IS NOT NULL ORDER BY 1"):format(source.name):gsub("@", each.name)
      for _, row in ipairs(ask(sql)) do list[#list + 1] = row[1] end
    end
  end
  -- Expressions use these types even where no table has them.
  values.array, values.timestamptz = values.array or { "{1,2}" }, values.timestamptz or { "2024-01-09 12:00:00+00" }
  return { sizes = sizes, values = values, weighted = weighted }
end

return model
