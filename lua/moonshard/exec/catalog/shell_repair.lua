-- Works out the steps that make a shell table, or bring one up to date, from the description of a node.
local object_names = require "moonshard.catalog.object_names"
local quote = require "moonshard.sql.quote"
local shell_sql = require "moonshard.exec.catalog.shell_sql"

local shell_repair = {}

---@class moonshard.ShellState
---@field name string the logical table's
---@field schema? string the shell's
---@field node_name string
---@field can_prepare boolean both servers allow two-phase commit
---@field node moonshard.TableDescription
---@field shell moonshard.TableDescription of whatever has the logical name on the default source

local function logical_name(state, part)
  if part.kind == "column" or state.name == state.node_name then return part.name end
  return (next(object_names.forms({ part.name }, state.name, state.node_name)))
end

-- On a node, a long index name is cut and ends in a digest. That cannot be reversed, so the shell's name is also
-- converted to the node's form and compared.
local function is_same(state, own, stored)
  return own.kind == stored.kind and (own.name == logical_name(state, stored)
    or own.kind ~= "column" and object_names.on_node(own.name, "given", state.name, state.node_name) == stored.name)
end

---@param state moonshard.ShellState
---@return moonshard.TablePart[] missing of the node
---@return moonshard.TablePart[] extra of the shell
---@return moonshard.TablePart[] retyped of the node
local function compare(state)
  local missing, extra, retyped, matched = {}, {}, {}, {}
  for _, stored in ipairs(state.node.parts) do
    local found
    for _, own in ipairs(state.shell.parts) do found = found or is_same(state, own, stored) and own end
    if found then matched[found] = true else missing[#missing + 1] = stored end
    if found and found.type ~= stored.type then retyped[#retyped + 1] = stored end
  end
  for _, own in ipairs(state.shell.parts) do extra[#extra + 1] = not matched[own] and own or nil end
  return missing, extra, retyped
end

---@param state moonshard.ShellState
---@return boolean
function shell_repair.is_needed(state)
  local missing, extra, retyped = compare(state)
  return not state.shell.is_shell or (missing[1] or extra[1] or retyped[1]) ~= nil
end

local function add_sql(state, table_sql, part)
  local name = quote.name(logical_name(state, part))
  if part.kind ~= "index" then return ("ALTER TABLE %s ADD %s %s %s"):format(table_sql, part.kind, name, part.sql) end
  return ("CREATE %sINDEX %s ON %s %s"):format(part.unique and "UNIQUE " or "", name, table_sql, part.sql)
end

local function drop_sql(state, table_sql, part)
  if part.kind == "index" then return "DROP INDEX " .. quote.qualified(state.schema, part.name) end
  return ("ALTER TABLE %s DROP %s %s"):format(table_sql, part.kind, quote.name(part.name))
end

-- One step, so that a role which cannot give the shell to the table's owner leaves none behind.
local function creation(state, table_sql, home)
  local columns = {}
  for _, part in ipairs(state.node.parts) do
    columns[#columns + 1] = part.kind == "column" and quote.name(part.name) .. " " .. part.sql or nil
  end
  local step = {
    shell_sql.execute(("CREATE TABLE %s (%s)"):format(table_sql, table.concat(columns, ", "))),
    shell_sql.execute(("ALTER TABLE %s OWNER TO %s"):format(table_sql, state.node.owner)),
    shell_sql.guard(table_sql, home),
  }
  for _, grant in ipairs(state.node.grants) do
    step[#step + 1] = shell_sql.execute(("GRANT %s ON %s TO %s"):format(grant.privilege, table_sql, grant.role))
  end
  return table.concat(step, "\n")
end

---@param state moonshard.ShellState whose node has its parts' `sql`
---@param home string the schema of the guard functions
---@return string[] steps for all but the foreign keys
---@return moonshard.TablePart[] foreign_keys those that the shell lacks
function shell_repair.steps(state, home)
  local table_sql, is_new = quote.qualified(state.schema, state.name), not state.shell.is_shell
  local missing, extra, retyped = compare(state)
  local steps, foreign_keys = { is_new and creation(state, table_sql, home) or nil }, {}
  local function add(sql) steps[#steps + 1] = shell_sql.on_shell(table_sql, sql) end
  for i = #extra, 1, -1 do add(drop_sql(state, table_sql, extra[i])) end
  for _, part in ipairs(retyped) do
    add(("ALTER TABLE %s ALTER %s TYPE %s USING NULL"):format(table_sql, quote.name(part.name), part.type))
  end
  for _, part in ipairs(missing) do
    if part.refers_to then
      foreign_keys[#foreign_keys + 1] = part
    elseif not (is_new and part.kind == "column") then
      add(add_sql(state, table_sql, part))
    end
  end
  return steps, foreign_keys
end

---@param state moonshard.ShellState
---@param part moonshard.TablePart a foreign key of the node
---@param referenced string the logical table that it refers to, as SQL
---@return string step
function shell_repair.foreign_key(state, part, referenced)
  local table_sql = quote.qualified(state.schema, state.name)
  local first, last = part.sql:find(") REFERENCES " .. part.refers_to.sql .. "(", 1, true)
  local sql = ("%s) REFERENCES %s%s"):format(part.sql:sub(1, first - 1), referenced, part.sql:sub(assert(last)))
  return shell_sql.on_shell(table_sql, add_sql(state, table_sql, { kind = part.kind, name = part.name, sql = sql }))
end

return shell_repair
