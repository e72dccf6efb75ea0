-- Parses statements with libpg_query, behind the core's guards. Internal.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"
local new_table = require "table.new"
local shape = require "moonshard.ffi.shape"
local text_errors = require "moonshard.ffi.text_errors"
local tree = require "moonshard.ffi.tree"

local parse = {}

---@type integer the major version of PostgreSQL whose grammar this build has
parse.version = core.ms_parse_version()

---The tokens that the parser saw: no comments, and only the first item of each collapsed list.
---@class moonshard.Tokens
---@field n integer
---@field start integer[]
---@field stop integer[]
---@field kind string[] "word", "quoted", "number", "string", "param", "operator", "junk", or the punctuation itself
---@field slot (integer|false)[]

local KINDS = {
  [core.MS_TOKEN_WORD] = "word",
  [core.MS_TOKEN_QUOTED] = "quoted",
  [core.MS_TOKEN_INTEGER] = "number",
  [core.MS_TOKEN_DECIMAL] = "number",
  [core.MS_TOKEN_STRING] = "string",
  [core.MS_TOKEN_SPECIAL_STRING] = "string",
  [core.MS_TOKEN_PARAM] = "param",
  [core.MS_TOKEN_OPERATOR] = "operator",
  [core.MS_TOKEN_JUNK] = "junk",
  [core.MS_TOKEN_CAST] = "::",
  [core.MS_TOKEN_OPEN] = "(",
  [core.MS_TOKEN_CLOSE] = ")",
  [core.MS_TOKEN_OPEN_BRACKET] = "[",
  [core.MS_TOKEN_CLOSE_BRACKET] = "]",
  [core.MS_TOKEN_COMMA] = ",",
  [core.MS_TOKEN_SEMICOLON] = ";",
  [core.MS_TOKEN_DOT] = ".",
  [core.MS_TOKEN_COLON] = ":",
}

---@type any the core's ms_parse
local parser = ffi.new "ms_parse"

---@param status integer
---@param text string
local function fail(status, text)
  local message, offset = status == core.MS_TEXT_SYNTAX and ffi.string(parser.message), parser.fault
  core.ms_parse_free(parser)
  if not message then return text_errors.raise(status) end
  local name = "syntax"
  if message:find "^memory exhausted" then
    name, message = "too_complex", "statement is nested too deeply"
  elseif message:find "^invalid byte sequence" then
    name = "bad_encoding"
  end
  text_errors.raise_at(name, message, text, offset)
end

-- Compiled by Debian 12's LuaJIT, it reads `parser.fault` after the call that clears it.
jit.off(fail)

---@param status integer
---@param text string
local function check(status, text)
  if status ~= core.MS_TEXT_OK then fail(status, text) end
end

---@param text string
local function list_tokens(text)
  shape.ensure(text)
  core.ms_parse_free(parser) -- in case Lua ran out of memory while taking the last result
  check(core.ms_parse_tokens(parser, shape.state), text)
end

---@return moonshard.Tokens
local function take_tokens()
  local n = parser.token_count
  local start, stop, kind, slot = new_table(n, 0), new_table(n, 0), new_table(n, 0), new_table(n, 0)
  for i = 1, n do
    local token = parser.tokens[i - 1]
    start[i], stop[i], kind[i], slot[i] = token.start, token.stop, KINDS[token.kind], token.slot > 0 and token.slot
  end
  core.ms_parse_free(parser)
  return { n = n, start = start, stop = stop, kind = kind, slot = slot }
end

---Scans the text, which need not parse.
---@param text string
---@return moonshard.Tokens
function parse.tokens(text)
  list_tokens(text)
  return take_tokens()
end

---Scans and parses the text. The tree holds only the first item of each collapsed list.
---@param text string
---@return table[] stmts libpg_query's
---@return moonshard.Tokens tokens
function parse.statement(text)
  list_tokens(text)
  check(core.ms_parse_tree(parser, shape.state), text)
  local json = ffi.string(parser.json)
  local tokens = take_tokens()
  return tree.decode(json).stmts or {}, tokens
end

---libpg_query alone, with no guard: the benchmark's yardstick.
---@param text string
---@return boolean parsed
function parse.bare(text)
  return (core.ms_parse_bare(text))
end

---@param word string in lower case
---@return boolean needs_quotes
function parse.is_keyword(word)
  return word:find "^[a-z_]+$" ~= nil and core.ms_parse_is_keyword(word)
end

return parse
