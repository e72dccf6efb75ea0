-- The shell's backslash commands. Each fails by raising one of the engine's errors.
local copy = require "moonshard.cli.console.copy"
local describe = require "moonshard.cli.console.describe"
local errors = require "moonshard.util.errors"
local formats = require "moonshard.cli.console.formats"
local repl = require "moonshard.cli.console.repl"
local suggest = require "moonshard.util.suggest"
local terminal = require "moonshard.cli.terminal"

local commands = { names = {} }

local function switched(name, now, argument)
  if argument ~= "" and argument ~= "on" and argument ~= "off" then
    errors.raise("bad_parameter", "expected on or off, not %s", argument)
  end
  local is_on = argument == "on" or argument == "" and not now
  terminal.say(("%s is %s."):format(name, is_on and "on" or "off"))
  return is_on
end

---@class moonshard.ShellCommand
---@field name string
---@field usage? string its argument, if it takes one
---@field help string
---@field is_code? boolean a semicolon at the argument's end is kept
---@field run fun(shell: moonshard.Shell, argument: string)

---@type moonshard.ShellCommand[]
local list

list = {
  { name = "explain", usage = "[SQL]", help = "show the route and SQL of this statement, or of the one typed last",
    is_code = true,
    run = function(shell, sql)
      if sql == "" then sql = shell:take_unfinished() or shell.last or "" end
      if sql == "" then errors.raise("syntax", "\\explain needs a statement") end
      shell:explain(sql)
    end },
  { name = "d", usage = "[TABLE]", help = "list the rules' tables, or show one's columns and nodes",
    run = function(shell, name)
      if name == "" then return print(describe.tables(shell.engine.rules)) end
      print(describe.table(shell.session, name, not shell:has_database()))
    end },
  { name = "copy", usage = "TABLE from|to FILE ...", help = "run COPY with a file on this machine, as psql does",
    run = copy.run },
  { name = "timing", usage = "[on|off]", help = "show how long each statement takes",
    run = function(shell, argument) shell.timing = switched("Timing", shell.timing, argument) end },
  { name = "x", usage = "[on|off]", help = "show each column of a table on its own line",
    run = function(shell, argument) shell.expanded = switched("Expanded display", shell.expanded, argument) end },
  { name = "format", usage = "table|csv|json", help = "choose how results are printed",
    run = function(shell, name)
      if not formats[name] then errors.raise("bad_parameter", "the format must be table, csv or json") end
      shell.format = name
    end },
  { name = "lua", usage = "[CODE]", help = "run Lua with moonshard, engine and session, or open a Lua prompt",
    is_code = true,
    run = function(shell, code)
      _G.moonshard, _G.engine, _G.session = require "moonshard", shell.engine, shell.session
      local ok = code == "" and repl.run(shell.input, shell.session)
        or code ~= "" and repl.evaluate(code, shell.session)
      shell.has_failed = shell.has_failed or not ok
    end },
  { name = "reload", help = "read the rules file and its plugins again",
    run = function(shell)
      if shell.session.block then errors.raise("active_transaction", "end the transaction before \\reload") end
      local reloaded, message, sqlstate = shell.engine:reload()
      if not reloaded then error(errors.new(assert(sqlstate), message .. "\nThe earlier rules stay in use."), 0) end
      shell.session:follow_reload()
      terminal.say(("Reloaded: %s."):format(terminal.count(#shell.engine.rules.tables, "table")))
    end },
  { name = "connect", help = "try the data sources again, when statements are only being explained",
    run = function(shell)
      if shell.is_offline then shell.is_offline = nil end
      if shell:has_database() then terminal.say "Connected." end
    end },
  { name = "r", help = "drop the unfinished statement", run = function(shell) shell:take_unfinished() end },
  { name = "q", help = "quit; an open transaction is rolled back", run = function(shell) shell.is_over = true end },
  { name = "?", help = "show this help",
    run = function()
      local rows = {}
      for i, each in ipairs(list) do rows[i] = { commands.names[i] .. " " .. (each.usage or ""), each.help } end
      print(table.concat(terminal.columns(rows), "\n"))
      print "\nA statement ends with a semicolon. Tab completes names. Ctrl-C cancels a statement or clears the input."
    end },
}

local named = {}
for i, command in ipairs(list) do commands.names[i], named[command.name] = "\\" .. command.name, command end
named.dt, named.quit, named.h, named.help, named.c = named.d, named.q, named["?"], named["?"], named.connect
named["d+"] = named.d

---@param shell moonshard.Shell
---@param line string from the backslash on
function commands.run(shell, line)
  local name, rest = line:match "^\\([^%s;]*)%s*(.*)"
  local command = named[name]
  if not command then
    local near = #name > 1 and suggest.among("\\" .. name, commands.names)
    errors.raise("syntax", "there is no command \\%s; %s", name, near and "did you mean " .. near .. "?" or "try \\?")
  end
  local argument = rest:match(command.is_code and "^.*%S" or "^.*[^%s;]") or ""
  if argument ~= "" and not command.usage then errors.raise("syntax", "\\%s takes no argument", name) end
  command.run(shell, argument)
end

return commands
