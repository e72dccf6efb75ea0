-- Runs PostgreSQL's pg_dump for one data source's definitions, and cuts what it writes into its entries.
local errors = require "moonshard.util.errors"
local failover = require "moonshard.pg.failover"
local script = require "moonshard.ffi.script"
local tls = require "moonshard.pg.tls"

local pg_dump = {}

---One object, as pg_dump heads it: `-- Name: post by_author; Type: TRIGGER; Schema: public; Owner: app`.
---@class moonshard.DumpEntry
---@field type string
---@field schema string
---@field name string
---@field sql string
---@field settings string the SET statements that choose its tablespace and access method
---@field is_post_data boolean it comes after the rows

---@class moonshard.PgDumpOptions
---@field program? string
---@field snapshot? string
---@field flags? string[]

local POST_DATA = {
  ACL = true, ["CHECK CONSTRAINT"] = true, CONSTRAINT = true, ["DEFAULT ACL"] = true, ["EVENT TRIGGER"] = true,
  ["FK CONSTRAINT"] = true, INDEX = true, POLICY = true, ["ROW SECURITY"] = true, RULE = true, STATISTICS = true,
  TRIGGER = true,
}
local NOT_FOUND = { ["126"] = true, ["127"] = true }

local function shell_word(word)
  return "'" .. tostring(word):gsub("'", [['\'']]) .. "'"
end

local function take_file(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read "*a"
  file:close()
  os.remove(path)
  return text
end

-- libpq reads no PKCS #12, and takes a key's password only on the command line. Only its owner can read this file.
local function write_certificate(source)
  if not source.certificate then return nil end
  local pem, why = tls.read_certificate(source.certificate)
  if not pem then return errors.raise("system", 'data source "%s": %s', source.name, why) end
  local path = os.tmpname()
  local file = assert(io.open(path, "wb"))
  file:write(pem.chain, pem.key)
  file:close()
  return path
end

-- The shell reads all this from a pipe, so no command line has the password. It also removes the certificate, so that
-- this happens even if we are killed.
local function shell_script(source, words, output, log)
  local lines, certificate = { "unset PGSERVICE PGHOSTADDR PGTARGETSESSIONATTRS" }, write_certificate(source)
  if certificate then
    lines[2] = ("trap %s EXIT; trap exit HUP INT TERM"):format(shell_word("rm -f " .. shell_word(certificate)))
  end
  -- Of several hosts, only the one that we use has our snapshot.
  source = failover.at(source, failover.current(source))
  for name, value in pairs {
    PGHOST = source.host, PGPORT = source.port, PGDATABASE = source.database, PGUSER = source.user,
    PGPASSWORD = source.password, PGSSLMODE = source.options.sslmode, PGSSLROOTCERT = source.options.sslrootcert,
    PGOPTIONS = source.options.options, PGCONNECT_TIMEOUT = math.ceil(source.pool.connect_timeout), LC_MESSAGES = "C",
    PGSSLCERT = certificate, PGSSLKEY = certificate,
  } do
    lines[#lines + 1] = ("export %s=%s"):format(name, shell_word(value))
  end
  local command = {}
  for i, word in ipairs(words) do command[i] = shell_word(word) end
  lines[#lines + 1] = ("{ %s </dev/null >%s; printf '\\n%%s' $? >&2; } 2>%s\n")
    :format(table.concat(command, " "), shell_word(output), shell_word(log))
  return table.concat(lines, "\n")
end

local function run(source, options)
  local words = { options.program or "pg_dump", "--schema-only", "--no-password", "--encoding=UTF8",
    "--no-publications", "--no-subscriptions", options.snapshot and "--snapshot=" .. options.snapshot or nil }
  for _, flag in ipairs(options.flags or {}) do words[#words + 1] = flag end
  local output, log = os.tmpname(), os.tmpname()
  local pipe = assert(io.popen("sh", "w"))
  pipe:write(shell_script(source, words, output, log))
  pipe:close()
  local text, said, status = take_file(output), take_file(log):match "^(.-)%s*(%d*)$"
  if status == "0" then return text end
  if NOT_FOUND[status] then
    errors.raise("system", "cannot run %s: install PostgreSQL's client programs, or give its path with --pg-dump",
      words[1])
  end
  local server, own = said:match "server version: ([%d.]+).-pg_dump version: ([%d.]+)"
  if server then
    errors.raise("system", 'pg_dump %s is too old for data source "%s", which runs PostgreSQL %s: give the path of a '
      .. "newer one with --pg-dump", own, source.name, server)
  end
  errors.raise("system", 'pg_dump failed on data source "%s": %s', source.name, said)
end

-- Only the comments between statements are searched for headings, since a function's body may hold any text.
local function split(text)
  local entries, preamble, settings, at, is_post_data = {}, {}, {}, 1, false
  while at <= #text do
    local piece = script.next(text, at, true)
    local name, type, schema = text:sub(at, piece.first_token - 1):match ".*%-%- Name: (.-); Type: (.-); Schema: (.-);"
    local sql = text:sub(piece.first_token, piece.stop)
    at = piece.ending == "\\" and (text:find("\n", piece.stop, true) or #text) + 1 or piece.stop + 1
    if name then
      is_post_data = is_post_data or POST_DATA[type] or false
      entries[#entries + 1] = { type = type, schema = schema, name = name, sql = "", is_post_data = is_post_data,
        settings = (settings.tablespace or "") .. (settings.table_access_method or "") }
    end
    local entry, setting = entries[#entries], sql:match "^SET default_(table[%l_]+) ="
    if setting then
      settings[setting] = sql .. "\n"
    elseif piece.ending == ";" and entry then
      entry.sql = entry.sql .. sql .. "\n"
    elseif piece.ending == ";" then
      preamble[#preamble + 1] = sql .. "\n"
    end
  end
  return entries, table.concat(preamble)
end

---@param source moonshard.Source
---@param options moonshard.PgDumpOptions
---@return moonshard.DumpEntry[] entries in an order in which they can be made
---@return string preamble the settings that they rely on
function pg_dump.entries(source, options)
  return split(run(source, options))
end

---@param flag "table"|"exclude-table"
---@param relation { schema: string, name: string }
---@return string flag that matches just this relation
function pg_dump.naming(flag, relation)
  return ('--%s="%s"."%s"'):format(flag, relation.schema:gsub('"', '""'), (relation.name:gsub('"', '""')))
end

---@param entry moonshard.DumpEntry
---@return string key the same for that object on any data source
function pg_dump.key(entry)
  return table.concat({ entry.type, entry.schema, entry.name }, "\0")
end

return pg_dump
