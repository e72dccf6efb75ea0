-- Lists the definitions in the rules' schema file that the rules cannot keep. It plans them, and runs nothing.
local Loader = require "moonshard.admin.load"
local errors = require "moonshard.util.errors"
local schema_file = require "moonshard.catalog.schema_file"

---@param engine moonshard.Engine
---@return moonshard.Omission[] findings
return function(engine)
  local path, findings, has_code = engine.rules.schema_file, {}, false
  if not path then return findings end
  local loader = Loader.new {
    skips_refused = true,
    execute = function(item, reader)
      if item.kind == "copy_from" then reader:expect_rows() end
      if not Loader.is_definition(item) then return nil end
      has_code = has_code or item.sql:lower():find "^create[%a%s]*%sfunction%s" ~= nil
      local _, message, sqlstate = engine:plan(item.sql)
      -- Any other failure may come from planning against the finished schema, and not the one so far.
      return sqlstate == errors.sqlstate.refused and errors.new(errors.sqlstate.refused, assert(message)) or nil
    end,
    left_out = function(item, reason) findings[#findings + 1] = Loader.omission(path, item, reason) end,
  }
  local failure, item = schema_file.reading(path, function(reader) return loader:run(reader) end)
  if failure then
    findings[#findings + 1] = { file = path, line = item.line, message = failure.message, severity = "error" }
  end
  if has_code then
    findings[#findings + 1] = {
      file = path, severity = "ignored", message = "the code of triggers and functions; add --sandbox to check it too",
    }
  end
  return findings
end
