-- `moonshard run`: runs a script in one session, and stops at its first error.
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "run" }

---@param parser table
function command.declare(parser)
  parser:summary("Run an SQL script.")
  parser:description("Runs a script's statements in one session, and stops at the first error.\n"
    .. "Each commits by itself unless the script says BEGIN. A transaction that is left open is rolled back.")
  parser:epilog([[
Examples:
   moonshard run rules.yaml schema.sql
   moonshard run rules.yaml -c 'SELECT * FROM t_order' --format csv > orders.csv
   moonshard run rules.yaml --sandbox - < migration.sql]])
  parser:argument("rules", "The rules file.")
  parser:argument("file", "The script, or - for standard input, which is the default without -c."):args("?")
  parser:option("-c --command", "Statements to run, after the file if there is one. May be repeated.")
    :argname("<sql>"):target("sql"):count("*")
  parser:option("--format", "How to print results.", "table"):choices { "table", "csv", "json" }
  sandbox.declare(parser)
end

---@param options { file?: string, sql: string[] }
---@return string? fault
function command.misuse(options)
  if options.file or options.sql[1] or not terminal.is_terminal(io.stdin) then return nil end
  return "give a file or -c SQL, or use `moonshard shell` to type statements"
end

---@return { name: string, text: string }[]? scripts
---@return string? message
local function read_scripts(options)
  local scripts, path = {}, options.file or not options.sql[1] and "-"
  if path then
    local text, problem = terminal.read(path)
    if not text then return nil, problem end
    scripts[1] = { name = path == "-" and "stdin" or path, text = text }
  end
  for i, text in ipairs(options.sql) do
    scripts[#scripts + 1] = { name = options.sql[2] and "-c #" .. i or "-c", text = text }
  end
  return scripts
end

---@return string? message of the first failure
local function run_scripts(session, scripts, display)
  local errors = require "moonshard.util.errors"
  local execute = require "moonshard.cli.console.execute"
  local interrupt = require "moonshard.standalone.interrupt"
  local place = require "moonshard.cli.console.place"
  local next_piece = require("moonshard.ffi.script").next

  interrupt.catch()
  for _, script in ipairs(scripts) do
    local text, at = script.text, 1
    while at <= #text do
      local piece = next_piece(text, at)
      if not piece.is_blank then
        local failure = interrupt.pressed() and errors.new(errors.sqlstate.timeout, "interrupted before this statement")
          or execute(session, text:sub(piece.start, piece.stop - 1), display)
        if failure then return place.failure(failure, text, piece, script.name) end
      end
      at = piece.stop + 1
    end
  end
end

---@param options { rules: string, file?: string, sql: string[], format: string, sandbox?: boolean }
---@return boolean? ok
---@return string? message
function command.run(options)
  local scripts, problem = read_scripts(options)
  if not scripts then return nil, problem end
  return sandbox.with_engine(options, function(engine)
    local session = engine:session()
    local message = run_scripts(session, scripts, options)
    if session.block then
      message = message and message .. "\nThe open transaction has been rolled back."
        or scripts[#scripts].name .. ": a transaction was left open, and has been rolled back; end it with COMMIT"
    end
    session:close()
    return not message, message
  end)
end

return command
