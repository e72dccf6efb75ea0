-- `moonshard dump`: writes the logical database as SQL.
local copy_progress = require "moonshard.cli.copy_progress"
local errors = require "moonshard.util.errors"
local sandbox = require "moonshard.cli.sandbox"
local terminal = require "moonshard.cli.terminal"

local command = { name = "dump" }

-- It is an error as SQL and, since \. must stand alone on its line, as the data of COPY.
local FAILED = "\n\\.moonshard dump failed, so this file is incomplete;\n"

---@param parser table
function command.declare(parser)
  parser:summary("Write the whole logical database as SQL.")
  parser:description("Writes every definition and row as they are at one moment, while writes go on. The SQL loads\n"
    .. "into one PostgreSQL with psql, or into any rules with `moonshard run`. It needs pg_dump.")
  parser:epilog("Examples:\n   moonshard dump rules.yaml --file shop.sql\n"
    .. "   moonshard dump rules.yaml --decrypt | psql -v ON_ERROR_STOP=1 shop")
  parser:argument("rules", "The rules file.")
  parser:option("-f --file", "Write to this file, which is replaced only by a complete dump."):argname("<path>")
  parser:flag("--decrypt", "Write encrypted columns in clear, under their logical names.")
  parser:flag("--incomplete", "Leave out what a dump cannot hold, such as large objects, instead of failing.")
  parser:flag("--no-owner", "Leave out the owners of objects.")
  parser:flag("--no-privileges", "Leave out grants.")
  parser:option("--pg-dump", "The pg_dump to run, if not the one on PATH."):argname("<path>")
end

local function check(ok, message)
  if not ok then errors.raise("system", "cannot write the dump: %s", message) end
  return ok
end

local function write_to(file, engine, options)
  local bar = copy_progress.writing(file, options.file or "dump")
  local function write(text)
    check(file:write(text))
    bar:advance(#text)
  end
  local function warn(message)
    bar:clear()
    terminal.say("moonshard: " .. message)
  end
  local ok, failure = pcall(require("moonshard.admin.dump").run, engine, options, write, warn)
  bar:clear()
  if not ok then error(failure, 0) end
  check(file:flush())
end

local function to_stdout(engine, options)
  local ok, failure = pcall(write_to, io.stdout, engine, options)
  if ok then return end
  io.stdout:write(FAILED)
  error(failure, 0)
end

local function to_file(engine, options)
  local partial = ("%s.%s.partial"):format(options.file, require("moonshard.ffi.random").uuid(4, false))
  local file = check(io.open(partial, "wb"))
  local ok, failure = pcall(function()
    write_to(file, engine, options)
    check(file:close())
    check(os.rename(partial, options.file))
  end)
  if ok then return end
  os.remove(partial)
  error(failure, 0)
end

---@param options { rules: string, file?: string }
---@return boolean? ok
---@return string? message
function command.run(options)
  return sandbox.with_engine(options, function(engine)
    (options.file and to_file or to_stdout)(engine, options)
    return true
  end)
end

return command
