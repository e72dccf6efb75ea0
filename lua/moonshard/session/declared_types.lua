-- Readies a request whose parameters have declared types. The OID of a user's type holds on the default source only,
-- so such a type is written into the text by name:
--   WHERE mood = $1  ->  WHERE mood = ($1::public.mood)
local FIRST_USER_OID = require("moonshard.catalog").FIRST_USER_OID
local executions = require "moonshard.route.execution"
local shape = require "moonshard.ffi.shape"
local type_oids = require "moonshard.exec.type_oids"

local declared_types = {}

local UNKNOWN = 705

local function with_casts(text, names)
  shape.ensure(text)
  local pieces, from = {}, 1
  for i = 0, shape.state.cell_count - 1 do
    local kind, number = shape.cell(i)
    if kind == shape.PARAM and names[number] then
      local cell = shape.state.cells[i]
      pieces[#pieces + 1] = ("%s($%d::%s)"):format(text:sub(from, cell.start), number, names[number])
      from = cell.stop + 1
    end
  end
  return table.concat(pieces) .. text:sub(from)
end

local function is_built_in(oid)
  return oid > 0 and oid < FIRST_USER_OID and oid ~= UNKNOWN
end

---@param call moonshard.Execution whose request has `types`
---@return moonshard.Execution call in which only built-in types are declared
function declared_types.apply(call)
  local given, are_built_in = assert(call.request.types), true
  for _, oid in pairs(given) do are_built_in = are_built_in and is_built_in(oid) end
  if are_built_in then return call end
  local request, types, names = {}, {}, {}
  for number, oid in pairs(given) do
    if is_built_in(oid) then types[number] = oid end
    if oid >= FIRST_USER_OID then names[number] = type_oids.name(call.session, oid) end
  end
  for field, content in pairs(call.request) do request[field] = content end
  request.text = next(names) and with_casts(request.text, names) or request.text
  request.types = next(types) and types or nil
  return executions.new(request, call.session)
end

return declared_types
