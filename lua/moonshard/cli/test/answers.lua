-- Runs a test file's statements on throwaway shards and on one plain database, and compares the answers.
local Statement = require "moonshard.sql.statement"
local catalog = require "moonshard.catalog"
local config = require "moonshard.config"
local difference = require "moonshard.cli.test.difference"
local errors = require "moonshard.util.errors"
local fixed = require "moonshard.cli.test.fixed"
local make_plain = require "moonshard.sandbox.plain"
local moonshard = require "moonshard"
local plans = require "moonshard.cli.test.plans"
local quote = require "moonshard.sql.quote"
local shards = require "moonshard.sandbox.shards"

---@class moonshard.Answers
---@field warnings string[]
---@field private sharded moonshard.Session
---@field private plain moonshard.Session
---@field private last_key integer
local Answers = {}
Answers.__index = Answers

-- Generated keys start above those that tests write out, because rows stay in the tables until the file ends.
local KEYS_START_AFTER = 1000000
local FIRST_USER_OID = catalog.FIRST_USER_OID

local function open(server, path, set, change)
  config.redirect(function(rules)
    if change then change(rules) end
    fixed.adopt(rules)
    server:point(rules, set)
  end)
  local engine, message = moonshard.load(path)
  config.redirect(function(rules) server:point(rules, set) end)
  if not engine then errors.raise("bad_rules", "%s", message) end
  return engine --[[@as moonshard.Engine]]
end

---Gives a test file databases of its own.
---@param server moonshard.Shards
---@param path string of the rules
---@param number integer of the file
---@return moonshard.Answers
function Answers.open(server, path, number)
  local plain, sharded = open(server, path, "plain " .. number, make_plain), open(server, path, "shards " .. number)
  local left_out = {}
  local self = { warnings = shards.create_schema(sharded, left_out), last_key = KEYS_START_AFTER }
  shards.create_schema(plain, left_out)
  self.sharded, self.plain = sharded:session(), plain:session()
  return setmetatable(self, Answers)
end

local function is_ordered(sql)
  local parsed, statement = pcall(Statement.parse, sql)
  return parsed and statement ~= nil and statement.root.sortClause ~= nil
end

local function lines_of(answer, ordered)
  local lines, names = {}, {}
  for i, row in ipairs(answer.rows) do
    local cells = {}
    for j, cell in ipairs(row) do cells[j] = type(cell) == "string" and quote.string(cell) or "NULL" end
    lines[i] = table.concat(cells, ", ")
  end
  if not ordered then table.sort(lines) end
  for i, column in ipairs(answer.columns) do
    names[i] = column.type < FIRST_USER_OID and ("%s (type %d)"):format(column.name, column.type) or column.name
  end
  if names[1] then table.insert(lines, 1, "columns: " .. table.concat(names, ", ")) end
  lines[#lines + 1] = answer.count and ("count: %d"):format(answer.count)
  return lines
end

---@private
function Answers:ask(session, case)
  plans.prepare(session, case, session == self.sharded)
  fixed.reset(case, self.last_key)
  local answer, message, sqlstate = session:raw(case.sql, case.params)
  local lines = answer and lines_of(answer, is_ordered(case.sql)) or { ("%s (SQLSTATE %s)"):format(message, sqlstate) }
  return { lines = lines, message = message, sqlstate = sqlstate, last_key = fixed.last_key() }
end

---@param case moonshard.RuleTest
---@return moonshard.TestFault?
function Answers:check(case)
  local actual, expected = self:ask(self.sharded, case), self:ask(self.plain, case)
  self.last_key = math.max(actual.last_key, expected.last_key)
  local fail_alike = actual.sqlstate and actual.sqlstate == expected.sqlstate
  local lines = case.compare ~= false and not fail_alike and difference(expected.lines, actual.lines)
  if lines then return { title = "answer (- one database, + shards)", lines = lines } end
  if case.fails and plans.is_error(case.fails, actual.sqlstate, actual.message) then return nil end
  if not (case.fails or actual.sqlstate) then return nil end
  lines = { "- " .. (case.fails or "none"), "+ " .. (actual.sqlstate and actual.lines[1] or "none") }
  return { title = "failure when run (- expected, + actual)", lines = lines }
end

function Answers:close()
  for _, session in ipairs { self.sharded, self.plain } do
    session:close()
    session.owner:close()
  end
end

return Answers
