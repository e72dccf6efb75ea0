-- The tables that random writes change: the fixture's, and two child tables.
-- The primary keys of `sale` and `line` lack a sharding column, so they are checked across nodes.
local lists = require "spec.differential.lists"
local model = require "spec.differential.model"
local process = require "spec.support.process"

local tables = {}

tables.rules = process.read_file("spec/fixtures/rules.yaml"):gsub("  bindingTables:", [[
  childTables:
    note: {parent: sale, joinKey: sale_id, parentKey: sale_id}
    address: {parent: customer, joinKey: customer_id, parentKey: id}
%0]])

tables.definitions = {
  "CREATE TABLE note (sale_id bigint, body text DEFAULT 'none', stars int CHECK (stars < 50))",
  "CREATE TABLE address (customer_id bigint PRIMARY KEY, town text, floor int DEFAULT 1)",
}

tables.rows = lists.join(require "spec.fixtures.rows", {
  "DELETE FROM sale WHERE sale_id / 2 % 2 <> customer_id % 2",
  "DELETE FROM line WHERE line_id % 4 <> customer_id % 2 * 2 + sale_id % 2",
  "INSERT INTO note SELECT sale_id, state, units FROM sale WHERE sale_id % 3 = 0",
  "INSERT INTO address SELECT id, town FROM customer WHERE id % 3 > 0",
})

local function column(name, type, domain, key)
  return { name = name, type = type, domain = domain or type, key = key }
end

tables.all = lists.join(model.tables, {
  { name = "note", weight = 2, parent = "sale",
    column("sale_id", "int", "sale", true), column("body", "text"), column("stars", "int") },
  { name = "address", primary = "customer_id", weight = 1,
    column("customer_id", "int", "customer", true), column("town", "text", "town"), column("floor", "int") },
})

-- The columns that identify and place a new row, as SQL over a whole number `#` that is not negative.
tables.keys = {
  customer = { id = "#" },
  sale = { sale_id = "#", customer_id = "# / 2 % 20" },
  line = { line_id = "#", sale_id = "# % 120", customer_id = "# / 2 % 20" },
  visit = { at = "timestamp '2024-01-01' + # % 90 * interval '1 day'" },
  word = { word = "'w' || # % 30" },
  state = { state = "'s' || # % 9" },
  town = { town = "'t' || # % 9" },
  note = { sale_id = "# % 120" },
  address = { customer_id = "#" },
}

-- The same keys as values.
function tables.key_values(name, n)
  local half = math.floor(n / 2) % 20
  return ({
    customer = { id = n },
    sale = { sale_id = n, customer_id = half },
    line = { line_id = n, sale_id = n % 120, customer_id = half },
    visit = { at = os.date("!%Y-%m-%d", 1704067200 + n % 90 * 86400) },
    word = { word = "w" .. n % 30 },
    state = { state = "s" .. n % 9 },
    town = { town = "t" .. n % 9 },
    note = { sale_id = n % 120 },
    address = { customer_id = n },
  })[name]
end

return tables
