-- The name that an index or a constraint of a sharded table has on each physical table.
local object_names = {}

---"given" is `idx_t_order_0`; "made" is PostgreSQL's own `t_order_0_pkey`; "bare" is the same on every node.
---@alias moonshard.NameForm "given"|"made"|"bare"

local LONGEST = 63
local MADE_ENDINGS = { pkey = true, key = true, fkey = true, check = true, excl = true, idx = true }

---@param name string
---@param bytes integer
---@return string clipped at most that many bytes, of whole characters
function object_names.clip(name, bytes)
  while bytes > 0 and name:find("^[\128-\191]", bytes + 1) do bytes = bytes - 1 end
  return name:sub(1, bytes)
end

-- Names on existing shards depend on this function, so it must never change.
local function digest(text)
  local hash = 0
  for i = 1, #text do hash = (hash * 65599 + text:byte(i)) % 4294967291 end
  return ("%08x"):format(hash)
end

---@param name string as the user knows it
---@param form moonshard.NameForm
---@param logical string the table's name
---@param physical string
---@return string
function object_names.on_node(name, form, logical, physical)
  if form == "bare" then return name end
  if form == "made" then return physical .. name:sub(#logical + 1) end
  local full = name .. "_" .. physical
  if #full <= LONGEST then return full end
  return object_names.clip(full, LONGEST - 9) .. "_" .. digest(full)
end

---Works out, from the names on one node, what the user calls each of them.
---@param stored string[]
---@param logical string
---@param physical string
---@return table<string, moonshard.NameForm>
function object_names.forms(stored, logical, physical)
  local forms, prefix, suffix = {}, physical .. "_", "_" .. physical
  for _, name in ipairs(stored) do
    if name:sub(-#suffix) == suffix then
      forms[name:sub(1, -#suffix - 1)] = "given"
    else
      local made = name:sub(1, #prefix) == prefix
      local known = made and logical .. name:sub(#prefix) or name
      forms[known] = forms[known] or (made and "made" or "bare")
    end
  end
  return forms
end

---How a name is stored. With no server, a name in PostgreSQL's own pattern is taken to be one that it made.
---@param name string
---@param logical string
---@param relation moonshard.Relation?
---@param is_new? boolean the statement gives this name to something
---@param keeps_name? boolean every node has the table's own name. The catalog then shows a node in place of a shell.
---@return moonshard.NameForm
function object_names.form(name, logical, relation, is_new, keeps_name)
  -- Stored bare, `index_on_post` would read back as `index_on`.
  local chosen = keeps_name and name:sub(-#logical - 1) ~= "_" .. logical and "bare" or "given"
  if relation and relation.name_forms then return relation.name_forms[name] or chosen end
  if is_new or (relation and relation.given_names and relation.given_names[name]) then return chosen end
  local looks_made = name:sub(1, #logical + 1) == logical .. "_" and MADE_ENDINGS[name:match "_(%l+)%d*$"]
  return looks_made and "made" or chosen
end

return object_names
