-- `moonshard run`: runs a script in one session, and stops at its first error.
local copy_progress = require "moonshard.cli.copy_progress"
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "run" }

local CHUNK_BYTES = 2 ^ 16

---@param parser table
function command.declare(parser)
  parser:summary("Run an SQL script.")
  parser:description("Runs a script's statements in one session, and stops at the first error.\n"
    .. "Each commits by itself unless the script says BEGIN. A transaction that is left open is rolled back.")
  parser:epilog([[
Examples:
   moonshard run rules.yaml schema.sql
   moonshard run rules.yaml -c 'SELECT * FROM t_order' --format csv > orders.csv
   pg_dump shop | moonshard run rules.yaml
   moonshard run rules.yaml -c 'COPY t_order FROM STDIN (FORMAT csv, HEADER)' < orders.csv
   moonshard run rules.yaml --sandbox - < migration.sql]])
  parser:argument("rules", "The rules file.")
  parser:argument("file", "The script, or - for standard input, which is the default without -c."):args("?")
  parser:option("-c --command", "Statements to run, after the file if there is one. May be repeated.")
    :argname("<sql>"):target("sql"):count("*")
  parser:option("--format", "How to print results.", "table"):choices { "table", "csv", "json" }
  parser:flag("--skip-refused", "Leave out the definitions that the rules cannot keep, and name each.")
  sandbox.declare(parser)
end

---@param options { file?: string, sql: string[] }
---@return string? fault
function command.misuse(options)
  if options.file or options.sql[1] or not terminal.is_terminal(io.stdin) then return nil end
  return "give a file or -c SQL, or use `moonshard shell` to type statements"
end

local function clearing(bar, ...)
  bar:clear()
  return ...
end

local function copy_to_stdout(session, sql)
  local bar, escapes = copy_progress.writing(io.stdout, "COPY"), terminal.is_terminal(io.stdout)
  return clearing(bar, session:copy_to(sql, function(rows)
    bar:advance(#rows)
    return io.stdout:write(escapes and terminal.safe_lines(rows) or rows)
  end))
end

---@param script moonshard.RunScript
local function copy(session, item, script)
  if item.kind == "copy_to" then return copy_to_stdout(session, item.sql) end
  if script.file then
    return clearing(script.file.bar, require("moonshard.admin.load").copy_rows(session, item, script.reader))
  end
  local rows = copy_progress.reading(io.stdin, "stdin")
  return clearing(rows.bar, session:copy_from(item.sql, function() return rows:read(CHUNK_BYTES) end))
end

---@return moonshard.Error? failure
local function run_item(session, item, script, options)
  local errors = require "moonshard.util.errors"
  local interrupt = require "moonshard.standalone.interrupt"
  if interrupt.pressed() then return errors.new(errors.sqlstate.timeout, "interrupted before this statement") end
  if item.kind == "statement" then return require "moonshard.cli.console.execute"(session, item.sql, options) end

  local done, message, sqlstate = interrupt.cancelling(session, copy, session, item, script)
  if not done then return errors.new(sqlstate, message) end
  local tag = ("COPY %d"):format(done.affected_rows)
  if item.kind == "copy_from" and options.format == "table" then print(tag) else terminal.say(tag) end
  local flushed, problem = io.stdout:flush()
  return not flushed and errors.new(errors.sqlstate.system, "cannot write the result: " .. problem) or nil
end

---@param script moonshard.RunScript
---@return string? message of the first failure
local function run_script(session, script, options)
  local Loader = require "moonshard.admin.load"
  local function clear_bar()
    if script.file then script.file.bar:clear() end
  end
  local loader = Loader.new {
    skips_refused = options.skip_refused,
    execute = function(item)
      clear_bar()
      local function run() return run_item(session, item, script, options) end
      if options.skip_refused and Loader.is_definition(item) then return Loader.with_savepoint(session, run) end
      return run()
    end,
    left_out = function(item, reason)
      clear_bar()
      terminal.say(("moonshard: %s:%d: left out: %s\n  %s")
        :format(script.reader.name, item.line, terminal.safe_lines(reason), terminal.safe(Loader.heading(item))))
    end,
  }
  local ok, failure, item = pcall(loader.run, loader, script.reader)
  clear_bar()
  if not failure then return nil end
  if not require("moonshard.util.errors").is(failure) then error(failure, 0) end
  if not (ok and item) then return ("%s (SQLSTATE %s)"):format(failure.message, failure.sqlstate) end
  local place = require "moonshard.cli.console.place"
  return place.failure(failure, item.text, item.piece, script.reader.name, item.text_line)
end

---@class moonshard.RunScript
---@field reader moonshard.ScriptReader
---@field file? moonshard.WatchedFile what the reader reads. Without one, COPY reads standard input, as with psql -c.

---@return moonshard.RunScript[]? scripts
---@return string? message
local function open_scripts(options)
  local Reader = require "moonshard.sql.script_reader"
  local scripts, path = {}, options.file or not options.sql[1] and "-"
  if path then
    local name, file, problem = "stdin", io.stdin --[[@as file*?]], nil
    if path ~= "-" then name, file, problem = path, io.open(path, "rb") end
    if not file then return nil, "cannot read " .. problem end
    local watched = copy_progress.reading(file, name)
    scripts[1] = { reader = Reader.new(watched --[[@as file*]], name), file = watched }
    watched.bar:clear()
  end
  for i, text in ipairs(options.sql) do
    scripts[#scripts + 1] = { reader = Reader.new(text, options.sql[2] and "-c #" .. i or "-c") }
  end
  return scripts
end

---@param options { rules: string, file?: string, sql: string[], format: string, sandbox?: boolean }
---@return boolean? ok
---@return string? message
function command.run(options)
  local scripts, problem = open_scripts(options)
  if not scripts then return nil, problem end
  return sandbox.with_engine(options, function(engine)
    local session, message = engine:session(), nil
    require("moonshard.standalone.interrupt").catch()
    for _, script in ipairs(scripts) do message = message or run_script(session, script, options) end
    if session.block then
      message = message and message .. "\nThe open transaction has been rolled back."
        or scripts[#scripts].reader.name .. ": a transaction was left open, and has been rolled back; "
          .. "end it with COMMIT"
    end
    session:close()
    return not message, message
  end)
end

return command
