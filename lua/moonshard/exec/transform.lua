-- Applies what decorators do to result columns, such as decrypting or masking them.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local plugin_errors = require "moonshard.util.plugin_errors"
local result = require "moonshard.pg.result"

local transform = {}

local TEXT, VARCHAR = 25, 1043

local Transformed = {}
Transformed.__index = Transformed

-- A plugin's message may quote the value that it failed on, which is the very one that it was to hide.
local function without(text, failure)
  local is_own = errors.is(failure)
  local message = is_own and failure.message or failure
  if type(message) ~= "string" or text == "" then return failure end
  message = message:gsub(text:gsub("%p", "%%%0"), "[hidden]")
  return is_own and errors.new(failure.sqlstate, message) or message
end

local function apply(step, text)
  local ok, changed = pcall(step.apply, text)
  if ok and type(changed) == "string" then return changed end
  local title = ('a transform of "%s"'):format(step.author)
  if not ok then plugin_errors.raised(title, step.apply, without(text, changed)) end
  plugin_errors.returned(title, step.apply, changed, "a string")
end

local function typmod_of(step, typmod)
  if not (step.typmod and typmod) then return typmod end
  local ok, changed = pcall(step.typmod, typmod)
  if ok and type(changed) == "number" then return changed end
  local title = ('a transform of "%s"'):format(step.author)
  if not ok then plugin_errors.raised(title, step.typmod, changed) end
  plugin_errors.returned(title, step.typmod, changed, "a number")
end

function Transformed:change(batch)
  local rows = result.raw(cursor.buffered({ batch, columns = self.columns })).rows
  for _, row in ipairs(rows) do
    for _, step in ipairs(self.steps) do
      if type(row[step.position]) == "string" then row[step.position] = apply(step, row[step.position]) end
    end
  end
  return cursor.of(self.columns, rows):next()
end

function Transformed:next()
  local batch = self.inner:next()
  self.count, self.tag = self.inner.count, self.inner.tag
  if not batch then return nil end
  local ok, changed = pcall(self.change, self, batch)
  if ok then return changed end
  self:close()
  error(changed, 0)
end

function Transformed:close()
  self.inner:close()
end

---@param inner moonshard.Cursor
---@param steps moonshard.Transform[] in the order in which they apply
---@return moonshard.Cursor
function transform.cursor(inner, steps)
  if not inner.columns[1] then return inner end
  local columns = table.move(inner.columns, 1, #inner.columns, 1, {})
  for _, step in ipairs(steps) do
    local column = columns[step.position]
    local ok, typmod = pcall(typmod_of, step, column.type == VARCHAR and column.typmod or nil)
    if not ok then
      inner:close()
      error(typmod, 0)
    end
    columns[step.position] = column.type == VARCHAR and { name = column.name, type = VARCHAR, typmod = typmod }
      or { name = column.name, type = TEXT, typmod = -1 }
  end
  return setmetatable({ inner = inner, steps = steps, columns = columns }, Transformed)
end

return transform
