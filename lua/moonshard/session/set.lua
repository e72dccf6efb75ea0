-- Changes a session's settings. A server checks each change and says what the value has become.
local block = require "moonshard.session.block"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local quote = require "moonshard.sql.quote"
local replay_log = require "moonshard.txn.replay_log"
local result = require "moonshard.pg.result"
local settings = require "moonshard.pg.settings"

local set = {}

local function any_of(words)
  local allowed = {}
  for word in words:gmatch "%S+" do allowed[word] = true end
  return allowed
end

local ON, OFF = any_of "on true yes 1", any_of "off false no 0"
local READS_ALIKE = "the servers must read a statement as the router does"
-- Settings that must keep their default: the values that are accepted, and the reason to give for any other.
local FIXED = {
  array_nulls = { ON, READS_ALIKE },
  backslash_quote = { any_of "safe_encoding", READS_ALIKE },
  client_encoding = { any_of "utf8 utf-8 unicode", READS_ALIKE },
  standard_conforming_strings = { ON, READS_ALIKE },
  transform_null_equals = { OFF, READS_ALIKE },
  seed = { {}, "it would stay on a pooled connection" },
  session_authorization = { {}, "use SET ROLE" },
}
-- SHOW search_path gives `a, b`, but SET would take that text as one name. So the user's own command is replayed.
local NAME_LISTS = any_of "search_path temp_tablespaces local_preload_libraries session_preload_libraries"
local IS_MODE = any_of(table.concat(settings.MODES, " "))

local function try_out(session, commands)
  return introspect.on_any(session.dispatcher, introspect.all_sources(session.generation.rules), function(source)
    return session.dispatcher:try_out(source, commands)
  end)
end

-- Replays the session's state on a borrowed connection, so that asking adds no source to its transaction.
local function ask_aside(session, command, question)
  local dispatcher = session.dispatcher
  local commands = dispatcher.transaction and dispatcher.transaction.commands
    or replay_log.new(dispatcher.settings, dispatcher.settings.modes)
  commands = table.move(commands, 1, #commands, 1, {})
  commands[#commands + 1] = command
  commands[#commands + 1] = question
  return try_out(session, commands)
end

---Runs a command for the rest of the transaction, if there is one, and in any case has a server check it.
---@param session moonshard.Session
---@param command string
---@param question? string
---@return moonshard.Cursor answer to the question
function set.apply(session, command, question)
  local transaction = session.dispatcher.transaction
  if transaction and transaction.branches[1] then return assert(block.command(session, command, question)) end
  local answer = ask_aside(session, command, question)
  if transaction then transaction:record(command) end
  return answer
end

---Changes modes of the open transaction. Until something has run, they simply join BEGIN.
---@param session moonshard.Session
---@param modes moonshard.Modes
function set.modes(session, modes)
  if session.block.savepoints[1] or session.dispatcher.transaction.branches[1] then
    if modes.transaction_read_only == "on" then block.allow_commit(session, modes) end
    set.apply(session, "SET TRANSACTION" .. settings.modes_sql(modes))
  end
  block.note_modes(session, modes)
end

-- A server checks the value in an empty transaction. Replaying the session's settings first could take a snapshot,
-- after which the isolation level cannot change.
local function change_mode(session, name, command)
  local commands = { "BEGIN", command, "SHOW " .. name }
  local value = result.raw(try_out(session, commands)).rows[1][1] --[[@as string]]
  if session.block then set.modes(session, { [name] = value }) end
  return value
end

local function note(session, name, entry, is_local)
  local dispatcher, open = session.dispatcher, session.block
  if open or not is_local then dispatcher.settings = settings.with(dispatcher.settings, name, entry) end
  if open and not is_local then open.lasting = settings.with(open.lasting, name, entry) end
end

---@class moonshard.Change
---@field name string in lower case
---@field command? string SQL that sets it until the transaction ends; nil resets the setting
---@field value? string as the user wrote it
---@field is_local? boolean

---@param session moonshard.Session
---@param change moonshard.Change
---@return string value
function set.change(session, change)
  local name, command = change.name, change.command
  local fixed = command and FIXED[name]
  if fixed and not fixed[1][(change.value or ""):lower()] then
    errors.refuse("%s cannot be changed: %s", name, fixed[2])
  end
  if name == "session_authorization" then name = "role" end
  if IS_MODE[name] then return change_mode(session, name, command or settings.command(name)) end
  local answer = set.apply(session, command or settings.command(name), "SHOW " .. quote.name(name))
  local value = result.raw(answer).rows[1][1] --[[@as string]]
  local replay = NAME_LISTS[name] and command or settings.command(name, value)
  note(session, name, command and { name = name, value = value, command = replay }, change.is_local)
  return value
end

---RESET ALL, which leaves the role alone.
---@param session moonshard.Session
function set.reset_all(session)
  local open = session.block
  for _, current in ipairs { session.dispatcher.settings, open and open.lasting } do
    for _, entry in ipairs(current) do
      if entry.name ~= "role" then
        if open then block.command(session, settings.command(entry.name)) end
        note(session, entry.name, nil, false)
      end
    end
  end
end

return set
