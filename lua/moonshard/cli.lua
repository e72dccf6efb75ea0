-- The `moonshard` command: parses the arguments and hands them to one of the modules in cli/.
local argparse = require "argparse"
local errors = require "moonshard.errors"
local version = require "moonshard.version"

local cli = {}

local SUCCESS, FAILURE, USAGE = 0, 1, 2

---@class moonshard.Command
---@field name string
---@field declare fun(parser: table) describes the command and its arguments to argparse
---@field run fun(options: table, argv: string[]): boolean?, string? true, or nil and what went wrong
---@field passes_arguments? boolean what follows the first argument is not ours to parse

---@type moonshard.Command[]
local commands = {
  (require "moonshard.cli.explain"),
  (require "moonshard.cli.lua"),
  (require "moonshard.cli.recover"),
}

local function exit_with_usage(parser, message)
  io.stderr:write(parser:get_usage(), "\n\nmoonshard: ", message, "\n")
  os.exit(USAGE)
end

local function new_parser()
  local parser = argparse("moonshard", "A Lua-scriptable sharding engine for PostgreSQL."):command_target("command")
  parser.error = exit_with_usage
  parser:flag("--version", "Show the version and exit."):action(function()
    print("moonshard " .. version)
    os.exit(SUCCESS)
  end)
  for _, command in ipairs(commands) do
    local subparser = parser:command(command.name)
    subparser.error = exit_with_usage
    command.declare(subparser)
  end
  return parser
end

---@param name string?
---@return moonshard.Command?
local function command_named(name)
  for _, command in ipairs(commands) do
    if command.name == name then return command end
  end
end

-- The engine's errors are the user's to mend. Anything else is a fault here, and its traceback is wanted.
local function describe(caught)
  return errors.is(caught) and caught.message or debug.traceback(tostring(caught), 2)
end

---@param argv string[] with the program's name at index 0
---@return integer status
function cli.main(argv)
  local command = command_named(argv[1])
  local options = new_parser():parse(command and command.passes_arguments and { argv[1], argv[2] } or argv)
  command = assert(command_named(options.command))

  local finished, result, message = xpcall(command.run, describe, options, argv)
  if finished and result then return SUCCESS end
  io.stdout:flush()
  io.stderr:write("moonshard: ", tostring(finished and message or result), "\n")
  return FAILURE
end

return cli
