-- Statements that crash or stall an unguarded parser, each with what must come of it: "ok" or a SQLSTATE.
local parse = require "moonshard.ffi.parse"

local function chain(term, count)
  return "SELECT 1" .. term:rep(count)
end

local function nest(open, close, count)
  return "SELECT " .. open:rep(count) .. "1" .. close:rep(count)
end

local hostile = {}

hostile.cases = {
  { "a sum of 4,000 terms", "ok", chain, "+1", 4000 },
  { "a sum of 150,000 terms", "54001", chain, "+1", 150000 },
  { "a chain of casts", "54001", chain, "::t", 150000 },
  { "a chain of ISNULL", "54001", chain, " ISNULL", 150000 },
  { "a chain of UNION", "54001", chain, " UNION SELECT", 150000 },
  { "a chain of JOIN", "54001", function() return "SELECT FROM t" .. (" CROSS JOIN t"):rep(70000) end },
  { "a long flat OR", "ok", chain, " OR a=1", 20000 },
  { "1,500 parentheses", "ok", nest, "(", ")", 1500 },
  { "1,000 calls", "ok", nest, "f(", ")", 1000 },
  { "1,000 subqueries", "ok", nest, "(SELECT ", ")", 1000 },
  { "100,000 parentheses", "54001", nest, "(", ")", 100000 },
  { "100,000 nested IN", "54001", nest, "1 IN (1,", ")", 100000 },
  { "a run of comments", "ok", chain, "/**/", 200000 },
  { "nested comments", "ok", nest, "/*", "*/", 200000 },
  { "a run of signs", "54001", chain, "+", 1000000 },
  { "a run of operators", "54001", chain, "<", 1000000 },
  { "signs between comments", "54001", chain, "+/**/", 200000 },
  { "near misses of a dollar tag", "42601", function() return "SELECT $aaaa$" .. ("$aaa"):rep(250000) end },
  { "a long list", "ok", function() return "SELECT 1 IN (" .. ("1,"):rep(1100000) .. "1)" end },
  { "too many tokens", "54001", chain, ",a", 1000000 },
  { "too many bytes", "54000", chain, " ", 64 * 2 ^ 20 },
  { "a NUL", "22021", chain, "\0; DROP TABLE t", 1 },
  { "invalid UTF-8", "22021", chain, " AS \255", 1 },
}

function hostile.outcome(case)
  local ok, failure = pcall(parse.statement, case[3](unpack(case, 4)))
  return ok and "ok" or failure.sqlstate or failure
end

return hostile
