-- Reads a COPY ... TO STDOUT statement.
local copy_options = require "moonshard.sql.copy_options"
local errors = require "moonshard.util.errors"
local parse = require "moonshard.ffi.parse"
local tree = require "moonshard.sql.tree"

local copy_to = {}

---@class moonshard.CopyTo: moonshard.LineFormat
---@field query? string
---@field may_write? boolean the query is not a plain SELECT
---@field schema? string
---@field table? string
---@field columns? string[]
---@field is_binary boolean
---@field header boolean
---@field force_quote? string[]|"*"
---@field encoding? string unless it is UTF-8

-- COPY (query) TO STDOUT
local function query_of(sql, tokens)
  local open, depth = nil, 0
  for i = 1, tokens.n do
    if tokens.kind[i] == "(" then open, depth = open or i, depth + 1 end
    if tokens.kind[i] == ")" then depth = depth - 1 end
    if open and depth == 0 then return sql:sub(tokens.stop[open] + 1, tokens.start[i]) end
  end
end

---@param sql string
---@return moonshard.CopyTo
function copy_to.parse(sql)
  local statements, tokens = parse.statement(sql)
  local node = #statements == 1 and statements[1].stmt.CopyStmt and tree.convert(statements[1].stmt) ---@type any
  if not node or node.is_from then errors.refuse("copy_to takes one COPY ... TO STDOUT statement") end
  if node.filename then errors.refuse("COPY cannot write a file on a server, or run a program: use TO STDOUT") end
  local read = node.query and node.query.tag == "SelectStmt" and node.query
  if read and read.intoClause then errors.refuse("COPY (SELECT INTO) is not supported") end
  local given, relation = copy_options.read(node.options, false), node.relation or {}
  ---@type moonshard.CopyTo
  local copy = {
    query = node.query and query_of(sql, tokens), may_write = node.query and (not read or read.withClause ~= nil),
    schema = relation.schemaname, table = relation.relname, columns = node.attlist and tree.names(node.attlist),
    is_csv = given.format == "csv", is_binary = given.format == "binary", header = given.header == true,
    force_quote = given.force_quote, encoding = given.encoding, delimiter = assert(given.delimiter),
    null = assert(given.null), quote = assert(given.quote), escape = assert(given.escape),
  }
  if node.query and not (read or node.query.returningList) then
    errors.refuse("COPY query must have a RETURNING clause")
  end
  return copy
end

return copy_to
