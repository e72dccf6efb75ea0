-- Follows stored code through all that it calls, and refuses what one data source cannot run by itself.
-- Such code is never rewritten: `SELECT count(*) FROM t_order` in a function sees at most one node's rows.
local advisory_locks = require "moonshard.plan.analysis.advisory_locks"
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local physical = require "moonshard.topology.physical"
local protected_columns = require "moonshard.plan.analysis.protected_columns"
local protection = require "moonshard.topology.protection"
local references = require "moonshard.sql.references"
local sequences = require "moonshard.plan.analysis.sequences"
local word_set = require("moonshard.util.collections").word_set

---A function, or something that a table runs by itself.
---@class moonshard.Code
---@field kind string "function", "operator", "type" or "unnamed"; or of a table "trigger", "view", "rule", "policy",
---"default", "constraint", "index", "domain", "action" or "cascade"
---@field name? string
---@field body string
---@field references moonshard.References of the body
---@field events? string the events that run it, with spaces between
---@field before_row? boolean of a trigger
---@field action? moonshard.ReferentialAction
---@field instead? boolean of a trigger or a rule
---@field transition_tables? string[] of a trigger
---@field other_table? string[] of a cascade, or a trigger on a table that the write reaches: its schema and name
---@field protected_table? string that table's logical name, if it has masked or encrypted columns
---@field schema? string of a function, like all below
---@field language? string
---@field visible? boolean
---@field volatile? boolean
---@field extension? boolean
---@field search_path? string
---@field argument_defaults? string
---@field min_arguments? integer
---@field max_arguments? integer

---@class moonshard.CodeReader
---@field look_up fun(self: moonshard.CodeReader, question: table): moonshard.CodeEntry

---What the code that has been followed may do.
---@class moonshard.CodeEffects
---@field entries moonshard.CodeEntry[] all that the verdict rests on
---@field functions? table<string, true> the names of the user's functions among that
---@field may_write? true
---@field leaves_session_state? true it may leave a setting or a lock on its connection
---@field advisory_locks? table<string, true> as in a Plan
---@field runs_user_code? true
---@field may_catch_errors? true it has an EXCEPTION clause, or may call code that has
---@field uses_unknown_tables? true it has dynamic SQL, or a body that cannot be read
---@field may_skip_row? true a trigger's function may return NULL

---Where in the chain of calls the inspector is.
---@class moonshard.CodeFrame
---@field label? string as in `function "f"`; nil for the statement itself
---@field caller? moonshard.CodeFrame
---@field routine? string the innermost function
---@field is_local? boolean the rules vouch for this function, or for one of its callers
---@field search_path? string
---@field transition_tables? string[] set for a trigger and for its function
---@field masked? table of a trigger: the masked columns of its table
---@field is_indirect? boolean of a trigger: it is on a protected table that the write does not name
---@field reads_errors? boolean it or one of its callers reads the text of errors that it catches
---@field is_body? boolean it is a function

---@class moonshard.Inspector
---@field rules moonshard.Rules
---@field catalog moonshard.Catalog
---@field reader moonshard.CodeReader
---@field effects moonshard.CodeEffects
---@field sources? string[] where the code runs; nil while any source would do
---@field needs_source? boolean it uses a table that only that source has
---@field private seen table<string, true>
local Inspector = {}
Inspector.__index = Inspector

local NONE = {}

-- These take a query or a table's name as a value. The last few belong to the extensions tablefunc and xml2.
local RUNS_SQL = word_set [[query_to_xml query_to_xml_and_xmlschema cursor_to_xml table_to_xml
  table_to_xml_and_xmlschema schema_to_xml schema_to_xml_and_xmlschema database_to_xml database_to_xml_and_xmlschema
  ts_stat ts_rewrite crosstab crosstab2 crosstab3 crosstab4 connectby xpath_table]]
local LEAVES_STATE = word_set [[set_config setseed pg_advisory_lock pg_advisory_lock_shared pg_try_advisory_lock
  pg_try_advisory_lock_shared set_limit dblink_connect dblink_connect_u]]
local WRITES_NOTHING = word_set "clock_timestamp gen_random_uuid pg_sleep random timeofday set_config"
local USES_SEQUENCE = word_set "nextval setval currval"
local COMPILED = word_set "c internal"

---@param rules moonshard.Rules
---@param catalog moonshard.Catalog a live one, with `code`
---@param effects moonshard.CodeEffects added to
---@param sources? string[]
---@return moonshard.Inspector
function Inspector.new(rules, catalog, effects, sources)
  return setmetatable({
    rules = rules, catalog = catalog, reader = catalog.code, effects = effects, sources = sources, seen = {},
  }, Inspector)
end

local function called_from(caller, label)
  return {
    caller = caller, label = label, routine = caller.routine, is_local = caller.is_local,
    search_path = caller.search_path, reads_errors = caller.reads_errors,
  }
end

-- For a refusal that localFunctions would not lift, so that it does not suggest that.
local function without_exemption(frame)
  return { caller = frame.caller, label = frame.label or not frame.caller and "the statement" or nil }
end

---@private
function Inspector:refuse(frame, format, ...)
  local labels, at = {}, frame
  while at do
    if at.label then table.insert(labels, 1, at.label) end
    at = at.caller
  end
  local way_out = "send that SQL as statements of their own"
  if frame.routine then
    way_out = way_out .. (', or list "%s" under localFunctions if it is meant to see one node'):format(frame.routine)
  end
  local subject = table.concat(labels, ", through ") .. (labels[2] and "," or "")
  local _, failure = pcall(errors.refuse, "%s %s: %s", subject, format:format(...), way_out)
  -- These are read again before the refusal is reported, in case someone has just mended one.
  failure --[[@as any]].functions = self.effects.functions
  error(failure, 0)
end

---@private
function Inspector:look_up(kind, name, schema, logical, version)
  local sources = logical and logical.sources or self.sources or self.rules.source_names
  local found = self.reader:look_up {
    kind = kind, name = name, schema = schema, table = logical, sources = sources, version = version,
    rules = self.rules,
  }
  local entries = self.effects.entries
  if not index_of(entries, found) then entries[#entries + 1] = found end
  return found.rows
end

-- Code may call itself. A second visit finds nothing new, unless the names in it now mean something else.
---@private
function Inspector:is_first_visit(frame, code, detail)
  local key = ("%p %s %s %s %s"):format(code, frame.is_local, frame.search_path, frame.reads_errors or false, detail)
  local is_first = not self.seen[key]
  self.seen[key] = true
  return is_first
end

---Whether a source has every table whole, and none is encrypted or masked. Any code is then safe to run there.
---@param source string
---@return boolean
function Inspector:has_everything(source)
  local rules = self.rules
  for _, home in pairs(rules.homes) do
    if home ~= source then return false end
  end
  for _, logical in ipairs(rules.tables) do
    if logical.kind == "sharded" or logical.nodes[2] or logical.sources[1] ~= source then return false end
  end
  return source == rules.default_source and not protection.applies(rules)
end

---@private
function Inspector:unknown(frame, reason)
  self.effects.may_write, self.effects.leaves_session_state = true, true
  if frame.is_local then return end
  self.effects.uses_unknown_tables = true
  self.sources, self.needs_source = self.sources or { self.rules.default_source }, true
  if not self.sources[2] and self:has_everything(self.sources[1]) then return end
  self:refuse(frame, "%s, so it may use a table that is sharded, protected or elsewhere", reason)
end

-- Behind PgBouncer, our DISCARD ALL may reach another server connection than the code did.
---@private
function Inspector:leaves_state(frame)
  self.effects.leaves_session_state = true
  for _, source in ipairs(frame.label and not frame.is_local and (self.sources or self.rules.source_names) or NONE) do
    if self.rules.source_named[source].pgbouncer then
      self:refuse(frame, 'leaves a setting, lock or temporary table that other clients of the PgBouncer of "%s" would '
        .. "get (SET LOCAL and set_config(..., true) do not)", source)
    end
  end
end

-- localFunctions says that one node's rows are enough. It does not lift a mask or encryption.
---@private
function Inspector:forbid_protected(frame, use)
  if protection.logical_name(self.rules, use.schema, use.name) then
    self:refuse(without_exemption(frame), 'uses "%s", whose columns it would see without their encryption or masks',
      use.name)
  end
end

---@private
function Inspector:forbid_values(frame, name)
  if protected_columns.shows_values(name) and protection.applies(self.rules) then
    self:refuse(without_exemption(frame), "uses %s, which shows the stored values of encrypted and masked columns",
      name)
  end
end

---@private
function Inspector:require_whole(frame, logical, use, writes)
  local rules, name = self.rules, use.name
  local owner = physical.owner(rules, use.schema, name)
  if owner then self:refuse(frame, 'uses "%s", which is one node of the sharded table "%s"', name, owner.name) end
  if logical.kind == "sharded" and (logical.nodes[2] or logical.nodes[1].table ~= name) then
    self:refuse(frame, 'uses the sharded table "%s"', name)
  elseif writes and logical.nodes[2] then
    self:refuse(frame, 'would write only one copy of the broadcast table "%s"', name)
  end
  -- Looking it up shows whether it has been resharded, or is a broadcast or child table that the rules leave out.
  local relation = self.catalog:get(use.schema, name)
  if relation and relation.needs_hint then errors.refuse("%s", relation.needs_hint) end
  if logical.kind == "broadcast" then return end
  self.sources, self.needs_source = self.sources or logical.sources, true
  for _, source in ipairs(self.sources) do
    if not logical.nodes_on[source] then
      self:refuse(frame, 'may run on data source "%s", but uses "%s", which is on "%s"', source, name,
        logical.sources[1])
    end
  end
end

local function writes_any(events)
  return events.insert or events.update or events.delete or events.truncate
end

-- The schemas that a bare name may be in, under a function's own `SET search_path`.
local function schemas_of(frame, use)
  local schemas = {}
  for item in (not use.schema and frame.search_path or ""):gmatch "[^,]+" do
    local schema = item:match '^%s*"?(.-)"?%s*$'
    if schema ~= "" and schema ~= "$user" and not schema:find "^pg_" then schemas[#schemas + 1] = schema end
  end
  return schemas[1] and schemas or { use.schema or false }
end

---Code uses a table.
---@param frame moonshard.CodeFrame
---@param use moonshard.TableReference
function Inspector:table(frame, use)
  if not use.schema and index_of(frame.transition_tables or NONE, use.name) then return end
  self:forbid_values(frame, use.name)
  local is_system = (use.schema or use.name):find "^pg_" and use.schema ~= "pg_temp"
  if is_system or use.schema == "information_schema" then return end
  local writes = writes_any(use.events)
  self.effects.may_write = self.effects.may_write or writes or nil
  for _, schema in ipairs(schemas_of(frame, use)) do
    local found = { schema = schema or nil, name = use.name, events = use.events }
    local logical = self.rules:table(found.schema, use.name)
    self:forbid_protected(frame, found)
    if not frame.is_local then self:require_whole(frame, logical, found, writes) end
    self:attached(frame, found, not frame.is_local and logical or nil)
    if not logical.implicit then return end
  end
end

local function is_fired(code, events)
  for event in code.events:gmatch "%a+" do
    if events[event] then return true end
  end
  return false
end

-- A handler around `DELETE FROM team` would get "Failing row contains (NULL, ann@x.org)" from a cascade to person.
---@private
function Inspector:forbid_caught_values(frame, use, cascade)
  if cascade.protected_table and frame.reads_errors and not frame.is_local and is_fired(cascade, use.events) then
    self:refuse(frame, 'reads the errors of a write to "%s", which may show the masked or encrypted values of "%s"',
      use.name, cascade.protected_table)
  end
end

local LABELS = {
  view = 'view "%s"', default = 'the default of %s.%s', domain = 'the domain of %s.%s', constraint = 'a check on "%s"',
  index = 'an index on "%s"',
}

---Follows what a table runs by itself on these events: triggers, rules, policies, defaults, checks, a view's query.
---@param frame moonshard.CodeFrame
---@param use moonshard.TableReference
---@param logical? moonshard.Table
---@return moonshard.Code[] fired
function Inspector:attached(frame, use, logical)
  local fired, is_replaced, view, view_frame = {}, false, nil, nil
  for _, code in ipairs(self:look_up("table", use.name, use.schema, logical, use.relation)) do
    if code.kind == "cascade" then
      self:forbid_caught_values(frame, use, code)
    elseif is_fired(code, use.events) then
      local label = LABELS[code.kind] and LABELS[code.kind]:format(use.name, code.name)
      local schema, name = code.protected_table and code.other_table[1] or use.schema, code.protected_table or use.name
      local inner = called_from(frame, label or ('%s "%s" on "%s"'):format(code.kind, code.name, name))
      -- The server printed these names for the session's search path.
      inner.search_path, inner.transition_tables = nil, code.transition_tables
      inner.masked, inner.is_indirect = self.rules:masked_columns(schema, name), code.protected_table ~= nil
      if self:is_first_visit(inner, code) then self:body(inner, code.references, code.kind == "default") end
      fired[#fired + 1], is_replaced = code, is_replaced or code.instead == true
      if code.kind == "view" then view, view_frame = code, inner end
    end
  end
  local base = view and not is_replaced and writes_any(use.events) and view.references.updatable
  if base and view and view_frame and self:is_first_visit(view_frame, view, use.events) then
    self:table(view_frame, { schema = base.schema, name = base.name, events = use.events })
  end
  return fired
end

---@private
function Inspector:sequence(frame, call)
  local written = references.constant(call.args[1])
  if type(written) ~= "string" then return self:unknown(frame, "computes the name of a sequence") end
  local schema, name = references.split_name(written)
  -- The sequence of a single table's column is where that table is.
  local owner = sequences.owner(self, schema, name)
  if owner and owner.table.kind == "single" then name = owner.name end
  self:table(frame, { schema = schema, name = name, events = NONE })
end

-- A lock on another source would have a second holder. localFunctions says that one source's clients are enough.
---@private
function Inspector:advisory_lock(frame, kind)
  if frame.is_local then return end
  local effects, home = self.effects, self.rules.default_source
  self.sources, self.needs_source = self.sources or { home }, true
  for _, source in ipairs(self.sources) do
    if source ~= home then
      self:refuse(frame, 'may run on data source "%s", but uses an advisory lock, and those are kept on "%s"', source,
        home)
    end
  end
  effects.advisory_locks = effects.advisory_locks or {}
  effects.advisory_locks[kind == "session" and "session_in_code" or kind] = true
end

-- A function that is written in C, or built in.
---@private
function Inspector:compiled(frame, call)
  local name, args = call.name, call.args or NONE
  self:forbid_values(frame, name)
  if RUNS_SQL[name] and not (name == "ts_rewrite" and args[3]) then
    self:unknown(called_from(frame, ('function "%s"'):format(name)), "takes its query or table as a value")
  elseif name == "set_config" then
    local setting = tostring(references.constant(args[1]))
    if setting:lower() == "search_path" then self:unknown(frame, "changes search_path") end
    if references.constant(args[3]) == true then return end
  end
  if LEAVES_STATE[name] then self:leaves_state(frame) end
end

local function may_be_meant(frame, call, code)
  if call.schema and call.schema ~= code.schema or not (call.schema or code.visible or frame.search_path) then
    return false
  end
  local count = call.args and #call.args
  return not count or count >= (code.min_arguments or 0) and count <= (code.max_arguments or count)
end

-- `INSERT INTO audit VALUES (to_jsonb(NEW))` and `NEW.note := NEW.phone` store a masked value where it has no mask.
local function copied_column(frame, found, masked, writes)
  for _, copy in ipairs(found.row_copies or NONE) do
    local is_stored = copy.into and not masked.named[copy.into] or not copy.into and writes
    if is_stored and copy.field == "*" then return masked[1].name end
    if is_stored and masked.named[copy.field] then return copy.field end
  end
  for _, use in ipairs(writes and found.tables or NONE) do
    if index_of(frame.transition_tables, use.name) then return masked[1].name end
  end
end

---@private
function Inspector:trigger_body(frame, found, masked)
  local effects, wrote_before = self.effects, self.effects.may_write
  effects.may_write = nil
  self:body(frame, found)
  local column = copied_column(frame, found, masked, effects.may_write)
  effects.may_write = effects.may_write or wrote_before
  if column then self:refuse(frame, 'may copy the masked column "%s" to where it has no mask', column) end
end

---@private
function Inspector:routine(frame, call, code)
  local effects, declared = self.effects, self.rules.local_functions
  local is_trigger = frame.transition_tables ~= nil and not frame.is_body
  -- An extension's functions that promise to change nothing are taken at their word, in whatever language.
  if COMPILED[code.language] or code.extension and not code.volatile then
    effects.may_skip_row = effects.may_skip_row or is_trigger or nil
    return self:compiled(frame, call)
  end
  local found, inner = code.references, called_from(frame, ('function "%s"'):format(code.name))
  inner.routine, inner.search_path = code.name, code.search_path or frame.search_path
  inner.is_local = frame.is_local or declared[code.name] or declared[code.schema .. "." .. code.name]
  inner.transition_tables, inner.is_body = is_trigger and frame.transition_tables or nil, true
  -- After `DELETE FROM team` has cascaded to person, a trigger's error names only this function.
  if frame.is_indirect then protection.note_indirect(self.rules, code.name) end
  effects.runs_user_code = true
  effects.functions = effects.functions or {}
  effects.functions[code.name] = true
  effects.may_skip_row = effects.may_skip_row or is_trigger and found.may_return_null or nil
  if not self:is_first_visit(inner, code, inner.transition_tables) then return end
  if is_trigger and frame.masked and not inner.is_local then
    self:trigger_body(inner, found, frame.masked)
  else
    self:body(inner, found)
  end
  if code.argument_defaults then self:body(inner, references.of_body("sql", code.argument_defaults)) end
end

---Code, or a statement, calls a function, uses an operator or casts to a type.
---@param frame moonshard.CodeFrame
---@param call moonshard.CodeReference
---@param skips_sequences? boolean the planner places the sequence calls and advisory locks that are written here
function Inspector:call(frame, call, skips_sequences)
  local known = call.kind == "function" and self.catalog:routine(call.name)
  if known and known.builtin then
    if known.volatile and not WRITES_NOTHING[call.name] then self.effects.may_write = true end
    if USES_SEQUENCE[call.name] and call.args and not skips_sequences then self:sequence(frame, call) end
    local lock = not skips_sequences and advisory_locks.KIND_OF[call.name]
    if lock then self:advisory_lock(frame, lock) end
    return self:compiled(frame, call)
  end
  for _, code in ipairs(self:look_up(call.kind, call.name, nil, nil, known or nil)) do
    if call.kind == "function" then
      if may_be_meant(frame, call, code) then self:routine(frame, call, code) end
    elseif self:is_first_visit(frame, code) then
      self:body(called_from(frame, ('%s "%s"'):format(call.kind, call.name)), code.references, true)
    end
  end
end

---Follows the functions behind casts and standard operators. Only the server knows which of them a statement uses.
function Inspector:unnamed()
  for _, code in ipairs(self:look_up("unnamed", "")) do
    self:body({ label = code.name .. " (which any statement may use)" }, code.references)
  end
end

---@param frame moonshard.CodeFrame
---@param found moonshard.References
---@param skips_sequences? boolean
function Inspector:body(frame, found, skips_sequences)
  frame.reads_errors = frame.reads_errors or found.reads_errors
  for _, use in ipairs(found.tables) do self:table(frame, use) end
  for _, call in ipairs(found.code) do self:call(frame, call, skips_sequences) end
  if found.unknown then self:unknown(frame, found.unknown) end
  if found.defines and self.rules.sources[2] and not frame.is_local then
    -- CREATE TYPE in a function would reach one source. That is enough only if every table is on the default source.
    local is_enough = self:has_everything(self.rules.default_source)
    if not is_enough then self:refuse(frame, "has DDL, which would reach only one data source") end
  end
  if found.catches_errors or found.unknown then self.effects.may_catch_errors = true end
  if found.sets then self:leaves_state(frame) end
end

return Inspector
