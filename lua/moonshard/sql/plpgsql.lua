-- Lists the SQL inside a PL/pgSQL body: its commands as they are, and each expression as a SELECT.
--
--   IF f(x) THEN y := (SELECT 1 FROM t); END IF;   gives   "SELECT f(x)" and "SELECT (SELECT 1 FROM t)"
--
-- libpg_query's own PL/pgSQL parser has no catalog, so it rejects valid code: a field of a %ROWTYPE variable,
-- ALIAS FOR $1, OPEN of a refcursor. A server has accepted the body, so finding where its parts end is enough.
local parse = require "moonshard.ffi.parse"
local word_set = require("moonshard.util.collections").word_set

local plpgsql = {}

---@class moonshard.PlpgsqlBody
---@field statements string[]
---@field stops table<integer, integer> for those that are commands: the offset just after the semicolon
---@field dynamic? boolean it has EXECUTE
---@field may_return_null? boolean some RETURN gives something else than NEW or OLD
---@field catches_errors? boolean it has an EXCEPTION clause
---@field row_copies moonshard.RowCopy[]

---A value of NEW or OLD that goes into a command, a variable or another field. One that is only tested is not listed.
---@class moonshard.RowCopy
---@field field string or "*" for the whole row
---@field into? string the field of NEW that is assigned

---@class moonshard.PlpgsqlReader
---@field text string
---@field tokens moonshard.Tokens
---@field body moonshard.PlpgsqlBody
---@field declaring? boolean
local Reader = {}
Reader.__index = Reader

local DEPTH = { ["("] = 1, ["["] = 1, [")"] = -1, ["]"] = -1 }
local STARTS_QUERY = word_set "select insert update delete merge with values table explain"
local SEMICOLON, EQUALS = word_set ";", word_set "= :="

---@param i integer
---@return string token a word in lower case, or punctuation; ";" past the end
function Reader:at(i)
  if i > self.tokens.n then return ";" end
  return self.text:sub(self.tokens.start[i] + 1, self.tokens.stop[i]):lower()
end

---@param i integer
---@param wanted table<string, true>
---@return integer found the next of these tokens outside brackets, or else the statement's semicolon
function Reader:find(i, wanted)
  local depth = 0
  while i <= self.tokens.n do
    local token = self:at(i)
    if depth == 0 and (token == ";" or wanted[token] and self:at(i - 1) ~= ".") then break end
    i, depth = i + 1, depth + (DEPTH[token] or 0)
  end
  return i
end

---@param first integer
---@param stop integer the token after the last
---@return string
function Reader:between(first, stop)
  local start = self.tokens.start
  return self.text:sub((start[first] or #self.text) + 1, start[stop] or #self.text)
end

---@param i integer
---@return string name
function Reader:name_at(i)
  return self:at(i):sub(1, 1) == '"' and self:between(i, i + 1):match '^"(.-)"' or self:at(i)
end

function Reader:note_row_copies(first, stop, into)
  for i = first, stop - 1 do
    if (self:at(i) == "new" or self:at(i) == "old") and self:at(i - 1) ~= "." then
      table.insert(self.body.row_copies, { field = self:at(i + 1) == "." and self:name_at(i + 2) or "*", into = into })
    end
  end
end

function Reader:expression(first, stop)
  if first < stop then table.insert(self.body.statements, "SELECT " .. self:between(first, stop)) end
end

-- `INTO [STRICT] a, b.c` names variables, and is no part of the command.
function Reader:command(first, stop)
  self:note_row_copies(first, stop)
  local into = self:find(first, word_set "into")
  while into < stop and (self:at(into - 1) == "insert" or self:at(into - 1) == "merge") do
    into = self:find(into + 1, word_set "into")
  end
  local sql = self:between(first, math.min(into, stop))
  if into < stop then
    local after = into + (self:at(into + 1) == "strict" and 3 or 2)
    while self:at(after) == "," or self:at(after) == "." do after = after + 2 end
    sql = sql .. self:between(after, stop)
  end
  if self:at(first) == "execute" then self.body.dynamic = true else table.insert(self.body.statements, sql) end
  self.body.stops[#self.body.statements] = self.tokens.stop[stop] or #self.text
end

-- Each reads the statement that starts at token `i` and has its next semicolon at `stop`.
-- One that ends before that semicolon returns its last token.
---@type table<string, fun(reader: moonshard.PlpgsqlReader, i: integer, stop: integer): integer?>
local STATEMENTS = {}

local function define(words, read)
  for word in words:gmatch "%S+" do STATEMENTS[word] = read end
end

local function condition_until(word)
  return function(reader, i)
    local stop = reader:find(i + 1, word_set(word))
    reader:expression(i + 1, stop)
    return word == "when" and stop - 1 or stop
  end
end

define("if elsif elseif when", condition_until "then")
define("while", condition_until "loop")
define("case", condition_until "when")
define("else loop", function(_, i) return i end)
define("exception", function(reader, i)
  reader.body.catches_errors = true
  return i
end)
define("end null get close", function() end)
define("<< #", function(_, i) return i + 2 end) -- <<label>>, and options such as #variable_conflict error
define("perform assert", function(reader, i, stop)
  reader:note_row_copies(i, stop)
  reader:expression(i + 1, stop)
end)
define("exit continue", function(reader, i, stop) reader:expression(reader:find(i, word_set "when") + 1, stop) end)

define("declare begin", function(reader, i)
  reader.declaring = reader:at(i) == "declare"
  return i
end)

define("fetch move", function(reader, i)
  local count = reader:find(i, word_set "absolute relative forward backward") + 1
  local cursor = reader:find(i, word_set "from in")
  if reader:at(count) ~= "all" then reader:expression(count, cursor) end
end)

-- A cursor's own query was read with its declaration, so only its arguments are left.
local function cursor_arguments(reader, name, stop)
  if name + 1 < stop then table.insert(reader.body.statements, "SELECT concat" .. reader:between(name + 1, stop)) end
end

define("open", function(reader, i, stop)
  local query = reader:find(i, word_set "for") + 1
  if query < stop then reader:command(query, stop) else cursor_arguments(reader, i + 1, stop) end
end)

define("for foreach", function(reader, i)
  local first = reader:find(i, word_set "in") + 1
  local stop, word = reader:find(first, word_set "loop"), reader:at(first)
  if STARTS_QUERY[word] or word == "execute" then
    reader:command(first, stop)
    return stop
  end
  if word == "reverse" or word == "array" and reader:at(i) == "foreach" then first = first + 1 end
  local by = math.min(reader:find(first, word_set "by"), stop)
  -- The two bounds of `1..n` become a select list.
  table.insert(reader.body.statements, "SELECT " .. reader:between(first, by):gsub("%.%.", " , "))
  reader:expression(by + 1, stop)
  return stop
end)

define("return", function(reader, i, stop)
  local word = reader:at(i + 1)
  if not (i + 2 == stop and (word == "new" or word == "old")) then reader.body.may_return_null = true end
  if word == "query" and i + 2 < stop then return reader:command(i + 2, stop) end
  reader:expression(word == "next" and i + 2 or i + 1, stop)
end)

-- RAISE level 'format', a, b USING option = c, option = d
define("raise", function(reader, i, stop)
  local option = reader:find(i, word_set "using")
  reader:expression(reader:find(i, word_set ",") + 1, option)
  while option < stop do
    local following = reader:find(option + 1, word_set ",")
    reader:expression(reader:find(option, EQUALS) + 1, following)
    option = following
  end
end)

function Reader:declaration(i, stop)
  local mark = self:find(i + 1, word_set "cursor default := =")
  if self:at(mark) == "cursor" then return self:command(self:find(mark, word_set "for is") + 1, stop) end
  self:note_row_copies(mark + 1, stop)
  self:expression(mark + 1, stop)
end

-- The `=` of an assignment such as `a.b[1] := 2`, whose target may be named like a keyword.
function Reader:equals_of(i)
  local after = i + 1
  while self:at(after) == "." or self:at(after) == "[" do
    after = self:at(after) == "." and after + 2 or self:find(after + 1, word_set "]") + 1
  end
  return EQUALS[self:at(after)] and after or nil
end

---@param i integer
---@return integer last token of the statement
function Reader:statement(i)
  local word, stop = self:at(i), self:find(i, SEMICOLON)
  local equals = self:equals_of(i)
  if self.declaring and word ~= "begin" and word ~= "declare" and word ~= "<<" then
    self:declaration(i, stop)
  elseif equals then
    table.insert(self.body.statements, "SELECT (NULL)" .. self:between(i + 1, equals))
    self:note_row_copies(equals + 1, stop, word == "new" and self:at(i + 1) == "." and self:name_at(i + 2) or nil)
    self:expression(equals + 1, stop)
  elseif STATEMENTS[word] then
    return STATEMENTS[word](self, i, stop) or stop
  else
    self:command(i, stop)
  end
  return stop
end

---@param text string
---@return moonshard.PlpgsqlBody
function plpgsql.read(text)
  local body = { statements = {}, stops = {}, row_copies = {} }
  local reader = setmetatable({ text = text, tokens = parse.tokens(text), body = body }, Reader)
  local i = 1
  while i <= reader.tokens.n do i = math.max(reader:statement(i), i) + 1 end
  return reader.body
end

return plpgsql
