-- The catalogue of failures. Inside the engine they are raised; the public API returns them.
local errors = {}

---@class moonshard.Error
---@field message string
---@field sqlstate string
---@field source? string the data source that reported it
---@field position? integer 1-based character in the statement, or with a `source` in the SQL sent there
---@field line? integer of the input of COPY FROM
---@field column? string the column in that line
---@field detail? string
---@field hint? string
---@field reported? table<string, string> the fields of a server's ErrorResponse, by their letters
---@field about? table<string, string> the same for a violation that the engine found: see `errors.raise_about`
---@field unanswered? boolean a connection from the pool proved dead before it said anything
---@field abandoned? boolean the connection ended before the server said how its work did
---@field can_retry? boolean the request did nothing, and may succeed if it is sent afresh
---@field is_heavy? boolean a read is to start again, in a transaction of its own
---@field lost_snapshot? boolean a consistent snapshot could not be taken or kept
---@field may_be_torn? boolean the nodes of a write may have read different states of another table
---@field overlapped? boolean a commit came between steps that could not share a snapshot
---@field missed_rows? boolean its nodes may have changed or locked only some rows of another transaction
---@field directory_changed? boolean the statement lacked an entry of a directory, or had one that is out of date
---@field row_moved? boolean a row that the statement looked for may have been on its way to another node
---@field met_switch? boolean a resharding's switch has stopped the statement
---@field view_changed? boolean an inlined view is no longer as the plan assumes
---@field uncarried? boolean a column's type cannot be read back from text
local Error = {}
Error.__index = Error

function Error:__tostring()
  return self.message
end

errors.sqlstate = {
  cannot_connect = "08001",
  connection_lost = "08006",
  outcome_unknown = "08007",
  protocol_violation = "08P01",
  refused = "0A000",
  ambiguous_parent = "21000",
  cardinality_violation = "21000",
  too_long = "22001",
  bad_encoding = "22021",
  negative_limit = "2201W",
  negative_offset = "2201X",
  bad_parameter = "22023",
  not_null = "23502",
  missing_parent = "23503",
  unique_violation = "23505",
  no_node = "23514",
  active_transaction = "25001",
  read_only = "25006",
  no_transaction = "25P01",
  aborted_transaction = "25P02",
  no_statement = "26000",
  bad_password = "28P01",
  no_cursor = "34000",
  serialization_failure = "40001",
  deadlock = "40P01",
  plugin_failed = "38000",
  no_savepoint = "3B001",
  no_privilege = "42501",
  syntax = "42601",
  undefined_column = "42703",
  undefined_object = "42704",
  type_mismatch = "42804",
  generated_always = "428C9",
  undefined_table = "42P01",
  undefined_parameter = "42P02",
  duplicate_cursor = "42P03",
  duplicate_statement = "42P05",
  duplicate_table = "42P07",
  bad_definition = "42P17",
  indeterminate_type = "42P18",
  out_of_memory = "53200",
  pool_exhausted = "53300",
  limit_exceeded = "54000",
  too_complex = "54001",
  too_many_columns = "54011",
  wrong_state = "55000",
  lock_not_available = "55P03",
  timeout = "57014",
  system = "58000",
  bad_rules = "F0000",
}

---@param sqlstate string
---@param message string
---@return moonshard.Error
function errors.new(sqlstate, message)
  return setmetatable({ sqlstate = sqlstate, message = message }, Error)
end

---@param name string a key of `errors.sqlstate`
---@param format string
---@param ... any
function errors.raise(name, format, ...)
  error(errors.new(assert(errors.sqlstate[name], name), format:format(...)), 0)
end

---Raises a constraint violation with the fields by which drivers tell one from another.
---@param about table<string, string> the names of its schema `s`, table `t`, column `c` and constraint `n`
---@param name string a key of `errors.sqlstate`
---@param format string
---@param ... any
function errors.raise_about(about, name, format, ...)
  local failure = errors.new(assert(errors.sqlstate[name], name), format:format(...))
  failure.about = about
  error(failure, 0)
end

---Declines a statement that cannot be answered exactly or atomically.
---@param format string
---@param ... any
function errors.refuse(format, ...)
  errors.raise("refused", format, ...)
end

---@param value any
---@return boolean
function errors.is(value)
  return getmetatable(value) == Error
end

---Calls `fn` as `pcall` does, but catches only the engine's errors. Anything else is a bug, and is raised again.
---@param fn function
---@param ... any
---@return boolean ok
---@return any outcome its first result, or the error
function errors.try(fn, ...)
  local ok, outcome = pcall(fn, ...)
  if not (ok or errors.is(outcome)) then error(outcome, 0) end
  return ok, outcome
end

---Calls `fn`, which may fail for want of a privilege, or because the role or the server is read-only.
---@param fn function
---@param ... any
---@return any answer nil if it failed in that way
function errors.if_allowed(fn, ...)
  local ok, outcome = errors.try(fn, ...)
  if ok then return outcome end
  local sqlstate = outcome.sqlstate
  if sqlstate ~= errors.sqlstate.no_privilege and sqlstate ~= errors.sqlstate.read_only then error(outcome, 0) end
end

-- Errors about data and syntax quote a value or a piece of the statement, which can be of any length. Other errors may
-- hold long instructions, such as the SQL that grants a privilege, and the rules' problems are all listed.
local QUOTING_BYTES, OTHER_BYTES = 500, 4000
local HEAD_BYTES, TAIL_BYTES = 300, 150

local function without_middle(text, limit)
  if not text or #text <= limit then return text end
  local head = text:sub(1, HEAD_BYTES):gsub("[\194-\255][\128-\191]*$", "")
  return head .. " ... " .. text:sub(-TAIL_BYTES):gsub("^[\128-\191]+", "")
end

---Cuts the middle out of an overlong message and detail, in place. Anything but an error is left alone.
---@param failure any
function errors.shorten(failure)
  local sqlstate = errors.is(failure) and failure.sqlstate
  if not sqlstate or sqlstate == errors.sqlstate.bad_rules then return end
  local quotes = (sqlstate:find "^2[23]" or sqlstate:find "^42") and sqlstate ~= "42501"
  local limit = quotes and QUOTING_BYTES or OTHER_BYTES
  failure.message, failure.detail = without_middle(failure.message, limit), without_middle(failure.detail, limit)
end

---Turns what `pcall` caught into the public `nil, message, sqlstate`. Misuse is raised again.
---@param caught any
---@return nil
---@return string message
---@return string sqlstate
function errors.report(caught)
  if caught == "not enough memory" then return nil, "out of memory", errors.sqlstate.out_of_memory end
  if not errors.is(caught) then error(caught, 0) end
  errors.shorten(caught)
  return nil, caught.message, caught.sqlstate
end

return errors
