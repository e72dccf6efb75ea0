-- Reads a script as psql does: statements, backslash commands, and the rows that follow COPY ... FROM STDIN.
-- It holds one statement or one chunk of rows at a time, so a dump of any size fits.
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"
local next_piece = require("moonshard.ffi.script").next

-- A string of 128 KB or more gets fresh pages from the system, which costs more than reading it.
local CHUNK_BYTES = 64 * 1024
local LONGEST_END_MARKER = #"\n\\.\r\n"
local DUMP_START, DUMP_END = "%-%- PostgreSQL database dump\r?\n", "%-%- PostgreSQL database dump complete"
local CUT_SHORT = "the dump is cut short: it does not end with pg_dump's closing comment"
local NOT_SCRIPTS = {
  ["^\255\254"] = "is UTF-16; save it as UTF-8",
  ["^\254\255"] = "is UTF-16; save it as UTF-8",
  ["^PGDMP"] = "is an archive of pg_dump; turn it into SQL with `pg_restore -f -`",
  ["^toc%.dat%z"] = "is an archive of pg_dump; turn it into SQL with `pg_restore -f -`",
  ["^\31\139"] = "is compressed; pipe it through `gunzip`",
}

---@class moonshard.ScriptItem
---@field kind "statement"|"copy_from"|"copy_to"|"command" the two COPYs are those of STDIN and STDOUT
---@field sql string without the comments before it, unless they have a hint; of a command, its line
---@field verb string its first word in lower case; of a command, without the backslash
---@field line integer
---@field in_dump boolean pg_dump or `moonshard dump` wrote it
---@field text string the part of the script that holds it, for showing an error's place
---@field text_line integer the line on which `text` starts
---@field piece moonshard.ScriptPiece its place in `text`

---@class moonshard.ScriptReader
---@field name string
---@field private file? file* until its end
---@field private text string
---@field private text_line integer
---@field private at integer the next byte of `text`
---@field line integer of that byte
---@field private in_dump boolean between pg_dump's opening and closing comments
---@field private is_own_dump? boolean
---@field private in_rows boolean a COPY's rows come next
---@field private at_row_start boolean
---@field private after_copy? string what followed the COPY on its line, which is read after the rows
local Reader = {}
Reader.__index = Reader

local function line_breaks(text, from, to)
  local count, at = 0, text:find("\n", from, true)
  while at and at <= to do count, at = count + 1, text:find("\n", at + 1, true) end
  return count
end

---@private
function Reader:advance(to)
  self.line, self.at = self.line + line_breaks(self.text, self.at, to - 1), to
end

---@private
---@return boolean has_more
function Reader:fill()
  if not self.file then return false end
  -- A long statement is scanned again after each read, so the reads grow with it.
  local chunk, problem = self.file:read(math.max(CHUNK_BYTES, #self.text - self.at))
  if problem then errors.raise("system", "cannot read %s: %s", self.name, problem) end
  if not chunk then
    self.file = nil
    return false
  end
  self.text, self.text_line, self.at = self.text:sub(self.at) .. chunk, self.line, 1
  return true
end

---@private
---@return string rest of the line, whose end is passed
function Reader:take_line()
  local stop = self.text:find("\n", self.at, true)
  while not stop and self:fill() do stop = self.text:find("\n", self.at, true) end
  stop = stop or #self.text + 1
  local rest = self.text:sub(self.at, stop - 1)
  if rest:find "\r[^\r]" then
    errors.raise("syntax", "%s:%d: the lines end in CR alone; save the script with LF or CRLF", self.name, self.line)
  end
  self:advance(math.min(stop, #self.text) + 1)
  return rest
end

---Raises if the file cannot be read, or is no script.
---@param source file*|string a file, which the caller closes, or the whole script
---@param name string for messages
---@return moonshard.ScriptReader
function Reader.new(source, name)
  local self = setmetatable({
    name = name, text = "", text_line = 1, at = 1, line = 1, in_dump = false, in_rows = false, at_row_start = true,
  }, Reader)
  if type(source) == "string" then self.text = source else self.file = source end
  self:fill()
  for pattern, fault in pairs(NOT_SCRIPTS) do
    if self.text:sub(1, 8):find(pattern) then errors.raise("bad_encoding", "%s %s", name, fault) end
  end
  if self.text:sub(1, 3) == "\239\187\191" then self.text = self.text:sub(4) end
  return self
end

-- Where the line `\.` starts, looking from `from`.
local function find_end_marker(text, from, at_row_start)
  if at_row_start and text:find("^\\%.\r?\n", from) then return from end
  local at = text:find("\n\\.", from, true)
  while at and not text:find("^\r?\n", at + 3) do at = text:find("\n\\.", at + 1, true) end
  return at and at + 1
end

---@private
function Reader:end_rows()
  self.in_rows = false
  if not self.after_copy then return end
  self.line = self.line - 1
  self.text, self.text_line, self.at = self.after_copy .. "\n" .. self.text:sub(self.at), self.line, 1
  self.after_copy = nil
end

---The next chunk of the rows of the last `copy_from` item, cut anywhere. They end at `\.`, or with the script.
---@return string? chunk
function Reader:rows()
  if not self.in_rows then return nil end
  repeat until #self.text - self.at >= 2 * LONGEST_END_MARKER or not self:fill()
  local text, from = self.text, self.at
  local marker = find_end_marker(self.file and text or text .. "\n", from, self.at_row_start)
  -- The last bytes are held back, as they may be the start of the marker.
  local stop = marker or #text + 1 - (self.file and LONGEST_END_MARKER or 0)
  if not (marker or self.file) and self.in_dump then
    errors.raise("syntax", "%s:%d: %s", self.name, self.line + line_breaks(text, from, #text), CUT_SHORT)
  end
  self:advance(stop)
  self.at_row_start = text:sub(stop - 1, stop - 1) == "\n"
  local is_last = marker or not self.file
  if marker then self:take_line() end
  if is_last then self:end_rows() end
  return stop > from and text:sub(from, stop - 1) or nil
end

local function copy_kind(sql)
  local parsed, statement = pcall(Statement.parse, sql)
  if not (parsed and statement) or statement.root.filename then return "statement" end
  return statement.root.is_from and "copy_from" or "copy_to"
end

---@private
---@return moonshard.ScriptPiece
function Reader:scan()
  while true do
    local piece = next_piece(self.text, self.at, true)
    -- A backslash inside a statement is left for the parser to report.
    if piece.ending == "\\" and not piece.is_blank then piece = next_piece(self.text, self.at) end
    if piece.ending == ";" or piece.ending == "\\" then return piece end
    local nul = self.text:find("\0", self.at, true)
    if nul then
      local line = self.line + line_breaks(self.text, self.at, nul)
      errors.raise("bad_encoding", "%s:%d: a statement cannot hold a NUL byte", self.name, line)
    end
    if not self:fill() then return piece end
  end
end

-- When pg_dump fails, the pipe just ends. Its opening and closing comments are the only way to tell.
---@private
function Reader:note_dump_comments(piece)
  local comments = self.text:sub(piece.start, piece.first_token - 1)
  local starts, ends = comments:match(".*()" .. DUMP_START), comments:match(".*()" .. DUMP_END)
  self.is_own_dump = self.is_own_dump or comments:find "^%-%- Dumped by moonshard " ~= nil
  if starts or ends then self.in_dump = (starts or 0) > (ends or 0) end
end

---Passes over any rows that were not read. Raises if a dump ends early.
---@return moonshard.ScriptItem? item nil at the end
function Reader:next()
  while self:rows() do end
  local piece
  repeat
    piece = self:scan()
    if piece.first_token - piece.start > #"-- PostgreSQL" then self:note_dump_comments(piece) end
    self:advance(piece.first_token)
    local is_last = piece.ending ~= ";" and piece.ending ~= "\\"
    if is_last and self.in_dump then errors.raise("syntax", "%s:%d: %s", self.name, self.line, CUT_SHORT) end
    if is_last and piece.is_blank then return nil end
    if piece.is_blank and piece.ending == ";" then self:advance(piece.stop + 1) end
  until not piece.is_blank or piece.ending == "\\"

  local comments = self.text:sub(piece.start, piece.first_token - 1)
  piece.start = piece.first_token
  local item = {
    kind = "statement", verb = "", line = self.line, in_dump = self.in_dump or self.is_own_dump == true,
    text = self.text, text_line = self.text_line, piece = piece, sql = self.text:sub(piece.first_token, piece.stop - 1),
  }
  if piece.ending == "\\" then
    item.kind, item.sql = "command", self:take_line():gsub("%s+$", "")
  else
    self:advance(math.min(piece.stop + 1, #self.text + 1))
  end
  item.verb = item.sql:match("^\\?(%a*)"):lower()
  if item.kind == "statement" and item.verb == "copy" then item.kind = copy_kind(item.sql) end
  if item.kind ~= "command" and comments:lower():find "shardingsphere[_ ]hint:" then
    item.sql, piece.start = comments .. item.sql, piece.start - #comments
  end
  return item
end

---Says that the rows of the last `copy_from` item are in the script, from the next line on.
function Reader:expect_rows()
  local rest = self:take_line()
  self.in_rows, self.at_row_start, self.after_copy = true, true, rest:find "%S" and rest or nil
end

return Reader
