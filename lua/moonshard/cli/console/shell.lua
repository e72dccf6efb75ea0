-- The SQL prompt: gathers lines into statements and backslash commands, and runs them in one session.
local account = require "moonshard.cli.explain.account"
local account_text = require "moonshard.cli.explain.text"
local commands = require "moonshard.cli.console.commands"
local describe = require "moonshard.cli.console.describe"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local execute = require "moonshard.cli.console.execute"
local host = require "moonshard.standalone.host"
local interrupt = require "moonshard.standalone.interrupt"
local place = require "moonshard.cli.console.place"
local protection = require "moonshard.topology.protection"
local script = require "moonshard.ffi.script"
local terminal = require "moonshard.cli.terminal"

---@class moonshard.Shell: moonshard.Display
---@field engine moonshard.Engine
---@field session moonshard.Session
---@field input moonshard.Input
---@field is_offline? boolean nil until the data sources have been tried
---@field timing? boolean
---@field last? string the latest statement
---@field has_failed? boolean
---@field is_over? boolean
---@field private pending string[] the lines of an unfinished statement
---@field private open string what those leave open, as a piece's `ending`
---@field private fell_back? boolean it is offline although that was not asked for
local Shell = {}
Shell.__index = Shell

local PROBE_SECONDS = 5

---@param engine moonshard.Engine
---@param input moonshard.Input
---@param options { format: string, offline?: boolean }
---@return moonshard.Shell
function Shell.new(engine, input, options)
  return setmetatable({
    engine = engine, session = engine:session(), input = input, format = options.format,
    is_offline = options.offline or nil, pending = {}, open = "",
  }, Shell)
end

local function probe(pools, source)
  local dispatcher = dispatchers.new(pools)
  dispatcher.deadline:begin_call()
  dispatcher.deadline:set(PROBE_SECONDS)
  ---@type boolean, any
  local ok, failure = pcall(dispatcher.run, dispatcher, { { source = source, sql = "SELECT 1" } })
  dispatcher.deadline:end_call()
  dispatcher:close()
  if ok then return nil end
  local is_silent = errors.is(failure) and failure.sqlstate == errors.sqlstate.timeout
  return is_silent and ('data source "%s" did not answer in %d s'):format(source, PROBE_SECONDS) or tostring(failure)
end

---Tries the data sources the first time, and says which are down.
---@return boolean any answered
function Shell:has_database()
  if self.is_offline ~= nil then return not self.is_offline end
  local engine, probes, down = self.engine, {}, 0
  for i, source in ipairs(engine.rules.sources) do probes[i] = host.spawn(probe, engine.pools, source.name) end
  for _, task in ipairs(probes) do
    local _, problem = host.wait(task)
    if problem then
      down = down + 1
      terminal.say(tostring(problem))
    end
  end
  self.is_offline = down == #probes
  self.fell_back = self.is_offline
  if self.is_offline then
    terminal.say "No database: statements are explained, not run. \\connect tries again; or start with --sandbox."
  end
  return not self.is_offline
end

-- Errors in a script give the line in the file. For typed input, lines count from the start of the statement.
local function report(self, failure, text, piece)
  self.has_failed = true
  if self.input.is_interactive then
    terminal.say("ERROR: " .. (text and place.failure(failure, text, piece) or failure.message))
  elseif text then
    local first_line = self.input.line - place.line_breaks(text:sub(1, -2))
    terminal.say(place.failure(failure, text, piece, "stdin", first_line))
  else
    terminal.say(("stdin:%d: %s"):format(self.input.line, failure.message))
  end
end

local function show_plan(self, sql)
  local call = { text = sql, params = {}, vars = self.session.vars, hint = self.session.hints }
  local ok, answer = errors.try(account, self.engine, call)
  if not ok then return answer end
  print(account_text(answer, sql))
end

---@param sql string
function Shell:explain(sql)
  local failure = show_plan(self, sql)
  if failure then report(self, failure, sql, { start = 1, first_token = 1, stop = #sql + 1 }) end
end

---@return string? sql the statement that has no semicolon yet
function Shell:take_unfinished()
  local text = table.concat(self.pending)
  self.pending, self.open = {}, ""
  if text == "" then return nil end
  self.last = text
  return text
end

local function end_interruptible(self, ...)
  if self.input.is_interactive then return ... end
  interrupt.release()
  if interrupt.pressed() then self.is_over, self.has_failed = true, true end
  return ...
end

---With piped input, Ctrl-C is caught only while a statement runs. Otherwise it could not end a wait for input.
---@param fn function
---@param ... any
---@return any ... what `fn` returns
function Shell:interruptibly(fn, ...)
  interrupt.catch()
  return end_interruptible(self, fn(...))
end

local function run_statement(self, text, piece)
  local sql = text:sub(piece.start, piece.stop - 1)
  local has_database, started = self:has_database(), host.now()
  local failure
  self.last = sql
  if has_database then
    failure = self:interruptibly(execute, self.session, sql, self)
  else
    failure = show_plan(self, sql)
    -- A script whose statements were meant to run must not seem to have succeeded.
    self.has_failed = self.has_failed or self.fell_back
  end
  if failure then report(self, failure, text, piece) end
  if self.timing then terminal.say(("Time: %.3f ms"):format((host.now() - started) * 1000)) end
end

local function run_command(self, line)
  local ok, failure = errors.try(commands.run, self, line)
  if not ok then report(self, failure) end
end

-- Runs what the pending lines complete, and keeps the rest. Ctrl-C drops the rest too.
local function consume(self)
  local text, at = table.concat(self.pending), 1
  self.pending, self.open = {}, ""
  while not (self.is_over or interrupt.pressed()) do
    local piece = script.next(text, at, true)
    if piece.ending == ";" then
      if not piece.is_blank then run_statement(self, text, piece) end
      at = piece.stop + 1
    else
      local is_command = piece.ending == "\\"
      local rest = piece.is_blank and "" or text:sub(piece.start, piece.stop - 1)
      if rest ~= "" then self.pending[1], self.open = is_command and rest .. "\n" or rest, piece.ending end
      if not is_command then return end
      -- A recalled entry may have more lines after the command.
      local line, after = text:match("^([^\n]*)\n?(.*)", piece.stop)
      self.open = self.pending[1] and script.next(self.pending[1], 1).ending or ""
      run_command(self, line)
      if after == "" then return end
      text, at = (self:take_unfinished() or "") .. after, 1
    end
  end
end

-- As in psql: what is left open, then "*" in a transaction or "!" in a failed one.
local function prompt(self)
  local transaction = self.session.block and self.session.dispatcher.transaction
  return ("%s%s%s> "):format(self.is_offline and "explain" or "moonshard",
    not self.pending[1] and "=" or self.open == "" and "-" or self.open,
    not transaction and "" or transaction.failed and "!" or "*")
end

local function suggest(rules, before)
  local command = before:match "\\%a*$"
  if command then return command, commands.names, " " end
  local names = {}
  for _, logical in ipairs(rules.tables) do table.insert(names, describe.name(logical)) end
  return before:match '[%w_$."\128-\255]*$', names, " "
end

local BARE_WORDS = { help = "\\?\n", quit = "\\q\n", exit = "\\q\n" }

-- A statement of several lines is one entry of the history. It is saved before it runs, in case that never ends.
local function take_typed(self, typed, line)
  local word = not self.pending[1] and line:match "^%s*(%a+)%s*;?%s*$"
  table.insert(self.pending, BARE_WORDS[word and word:lower()] or line)
  local text, piece = table.concat(self.pending), { stop = 0, ending = ";" }
  while piece.ending == ";" do piece = script.next(text, piece.stop + 1, true) end
  typed = typed .. line
  if piece.is_blank or piece.ending == "\\" then
    self.input:remember(typed, protection.is_mentioned(self.engine.rules, typed .. text))
    typed = ""
  end
  consume(self)
  return self.pending[1] and typed or ""
end

---Reads until `\q` or the end of the input.
function Shell:run()
  local input, typed = self.input, ""
  local function suggest_here(before) return suggest(self.engine.rules, before) end
  while not self.is_over do
    input:use "sql"
    local line, interrupted = input:read(prompt(self), suggest_here)
    if interrupted then
      self.pending, self.open, typed = {}, "", ""
    elseif not line then
      break
    elseif input.is_interactive then
      typed = take_typed(self, typed, line)
    else
      table.insert(self.pending, line)
      -- Scanning after every line would be quadratic in a long statement.
      if line:find "[;\\]" then consume(self) end
    end
  end
  if input.is_interactive or self.is_over then return end
  local text = table.concat(self.pending)
  local piece = script.next(text, 1)
  if not piece.is_blank then run_statement(self, text, piece) end
end

return Shell
