-- Runs a rules file's schema through an engine. The file may be written by hand or by pg_dump.
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local map = require("moonshard.util.collections").map
local quote = require "moonshard.sql.quote"
local schema_file = require "moonshard.catalog.schema_file"

local schema = {}

local ROWS_PER_INSERT = 500
local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v" }

-- A sandbox has one role, and pg_dump's settings are those of another server's version.
local SKIPPED = {
  "^set ", "^select pg_catalog%.set_config", "^grant ", "^revoke ", "^alter default privileges ",
  "^alter .* owner to %S+$", '^alter .* owner to ".*"$', "^alter sequence .* owned by ", "^create schema public$",
}
-- A column's default may name a sequence on any node.
local EVERYWHERE = { "^create sequence ", "^select pg_catalog%.setval" }

local function matches(words, patterns)
  return any(patterns, function(pattern) return words:find(pattern) end)
end

local function row_of(line)
  local cells = {}
  for cell in (line .. "\t"):gmatch "([^\t]*)\t" do
    cells[#cells + 1] = cell == "\\N" and "NULL"
      or quote.string((cell:gsub("\\(.)", function(letter) return ESCAPES[letter] or letter end)))
  end
  return "(" .. table.concat(cells, ", ") .. ")"
end

local function insert_copied(session, target, lines)
  for first = 1, #lines, ROWS_PER_INSERT do
    local rows = {}
    for i = first, math.min(first + ROWS_PER_INSERT - 1, #lines) do rows[#rows + 1] = row_of(lines[i]) end
    local sql = ("INSERT INTO %s OVERRIDING SYSTEM VALUE VALUES %s"):format(target, table.concat(rows, ", "))
    local done, message, sqlstate = session:raw(sql)
    if not done then return nil, message, sqlstate end
  end
  return true
end

local function run_everywhere(session, sql, words)
  local units = map(session.generation.rules.source_names, function(source) return { source = source, sql = sql } end)
  local ok, failure = pcall(session.dispatcher.run, session.dispatcher, units)
  -- The sequence of an identity column has another name on each node.
  if ok or words:find "^select" then return true end
  return errors.report(failure)
end

local function run(session, statement)
  local sql = statement.sql
  local words = sql:lower():gsub("%s+", " "):gsub("[ ;]+$", "")
  if matches(words, SKIPPED) then return true end
  if matches(words, EVERYWHERE) then return run_everywhere(session, sql, words) end
  if statement.data then return insert_copied(session, sql:match "^%a+%s+(.*)%s+%a+%s+%a+[;%s]*$", statement.data) end
  return session:raw(sql)
end

local function statements_in(path)
  local file, complaint = io.open(path, "rb")
  if not file then errors.raise("bad_rules", "cannot read the schema: %s", complaint) end
  local text = assert(file):read "*a"
  assert(file):close()
  return schema_file.statements(text, path)
end

---@param engine moonshard.Engine
---@param left_out table<integer, string> by statement: why it does not run. Those that the engine refuses are added.
---@return string[] warnings about those
function schema.load(engine, left_out)
  local path, warnings = engine.rules.schema_file, {}
  if not path then return warnings end
  local session = engine:session()
  -- A function's body names logical tables, which no shard has.
  assert(session:raw "SET check_function_bodies = off")
  for i, statement in ipairs(statements_in(path)) do
    if not left_out[i] then
      local done, message, sqlstate = run(session, statement)
      if sqlstate == errors.sqlstate.refused then
        left_out[i] = message
        warnings[#warnings + 1] = ("%s:%d: left out of the sandbox: %s"):format(path, statement.line, message)
      elseif not done then
        session:close()
        errors.raise("bad_rules", "%s:%d: %s (SQLSTATE %s)", path, statement.line, message, sqlstate)
      end
    end
  end
  session:close()
  return warnings
end

return schema
