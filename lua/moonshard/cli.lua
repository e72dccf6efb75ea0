-- The `moonshard` command: parses the arguments and hands them to one of the modules in cli/.
local argparse = require "argparse"
local errors = require "moonshard.util.errors"
local terminal = require "moonshard.cli.terminal"
local version = require "moonshard.version"

local cli = {}

local SUCCESS, FAILURE, USAGE = 0, 1, 2

---@class moonshard.Command
---@field name string
---@field declare fun(parser: table) describes the command and its arguments to argparse
---@field run fun(options: table, argv: string[]): boolean?, string? true, or nil and a message unless it has said why
---@field misuse? fun(options: table): string? what is wrong with the arguments, beyond what argparse can see
---@field own_arguments? fun(argv: string[]): string[] those that are ours to parse, if not all are

---In the order of `--help`. Each loads the engine only when it runs, so that the others start quickly.
---@type moonshard.Command[]
local commands = {
  (require "moonshard.cli.init"),
  (require "moonshard.cli.check"),
  (require "moonshard.cli.explain"),
  (require "moonshard.cli.spread"),
  (require "moonshard.cli.diff"),
  (require "moonshard.cli.test"),
  (require "moonshard.cli.shell"),
  (require "moonshard.cli.run"),
  (require "moonshard.cli.serve"),
  (require "moonshard.cli.dump"),
  (require "moonshard.cli.verify"),
  (require "moonshard.cli.reshard"),
  (require "moonshard.cli.adopt"),
  (require "moonshard.cli.index"),
  (require "moonshard.cli.tenant"),
  (require "moonshard.cli.lua"),
  (require "moonshard.cli.recover"),
  (require "moonshard.cli.id"),
}

local function exit_with_usage(parser, message)
  terminal.say(("%s\n\nmoonshard: %s\nAdd --help for more."):format(parser:get_usage(), message))
  os.exit(USAGE)
end

local function new_parser()
  local parser = argparse("moonshard", "A Lua-scriptable sharding engine for PostgreSQL."):command_target("command")
  parser:epilog [[
Examples:
   moonshard check rules.yaml
   moonshard explain rules.yaml 'SELECT * FROM t_order WHERE user_id = 7'
   moonshard diff --help]]
  parser.error = exit_with_usage
  parser:flag("--version", "Show the version and exit."):action(function()
    print("moonshard " .. version)
    os.exit(SUCCESS)
  end)
  for _, command in ipairs(commands) do
    local subparser = parser:command(command.name)
    subparser.error = exit_with_usage
    command.declare(subparser)
    subparser:action(function(options)
      local fault = command.misuse and command.misuse(options)
      if fault then subparser:error(fault) end
    end)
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

-- argparse would take the negative number in `--param -5` for an option.
local function with_values_attached(argv)
  local words = {}
  for _, word in ipairs(argv) do
    local option = word:find "^%-%d" and words[#words] or ""
    local joint = option:find "^%-%-[%a-]+$" and "=" or option:find "^%-%a$" and ""
    if joint then words[#words] = option .. joint .. word else words[#words + 1] = word end
  end
  return words
end

-- The engine's errors are the user's to mend. Anything else is a fault here, and its traceback is wanted.
local function describe(caught)
  return errors.is(caught) and caught.message or debug.traceback(tostring(caught), 2)
end

---@param argv string[] with the program's name at index 0
---@return integer status
function cli.main(argv)
  local command = command_named(argv[1])
  local words = command and command.own_arguments and command.own_arguments(argv) or with_values_attached(argv)
  local options = new_parser():parse(words)
  command = assert(command_named(options.command))

  local finished, result, message = xpcall(command.run, describe, options, argv)
  if finished and result then return SUCCESS end
  if not finished then message = tostring(result) end
  if message then terminal.say("moonshard: " .. tostring(message)) end
  return FAILURE
end

return cli
