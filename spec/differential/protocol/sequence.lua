-- Makes seeded sequences of a client's messages. A step is a list of messages that belong together.
-- A message is { type, body, what a report calls it }.
local int32 = require "moonshard.server.int32"
local new_random = require "spec.stress.random"

local sequence = {}

local INT4, INT8, TEXT = 23, 20, 25
-- Sharded, broadcast and single. Each has the columns id, owner and note.
sequence.TABLES = { "item", "label", "memo" }

-- `@` stands for a table, and `#` for a small number. Then come the types of the parameters.
local QUERIES = {
  { "SELECT * FROM @ WHERE owner = $1 ORDER BY id, owner", INT4 },
  { "SELECT note, id FROM @ WHERE owner = $1 AND id >= $2 ORDER BY id, owner", INT4, INT8 },
  { "SELECT * FROM @ ORDER BY id, owner" }, { "SELECT * FROM @ WHERE owner = # ORDER BY id, owner" },
  { "SELECT count(*), sum(id), max(note) FROM @" }, { "SELECT id FROM @ WHERE note = $1 ORDER BY id LIMIT 3", TEXT },
  { "SELECT i.id, t.note FROM item i JOIN @ t ON t.id = i.owner ORDER BY 1, 2" }, { "SELECT FROM @ WHERE id < #" },
  { "SELECT * FROM @ WHERE owner = # ORDER BY id FOR UPDATE" }, { "SELECT $1::int + 1, $2::text", INT4, TEXT },
  { "VALUES (1, 'a'), (2, NULL);" },
}
local WRITES = {
  { "INSERT INTO @ (id, owner, note) VALUES ($1, $2, $3)", INT8, INT4, TEXT },
  { "INSERT INTO @ (id, owner, note) VALUES (1#, 1, 'new'), (2#, 2, 'new')" },
  { "INSERT INTO @ (id, owner, note) VALUES (3#, $1, 'back') RETURNING *", INT4 },
  { "UPDATE @ SET note = $1 WHERE owner = $2", TEXT, INT4 }, { "UPDATE @ SET note = note || '!'" },
  { "UPDATE @ SET note = 'same' WHERE id > # RETURNING note" }, { "DELETE FROM @ WHERE id = $1", INT8 },
  { "DELETE FROM @ WHERE owner = #" },
}
local CONTROL = {
  { "BEGIN" }, { "BEGIN" }, { "BEGIN" }, { "COMMIT" }, { "COMMIT" }, { "ROLLBACK" }, { "START TRANSACTION READ ONLY" },
  { "SAVEPOINT a" }, { "ROLLBACK TO a" }, { "RELEASE a" },
}
local OTHERS = {
  { "" }, { " ; " }, { "/* nothing */" }, { "SET TimeZone = 'Etc/GMT+#'" },
  { "SET application_name = 'app #'" }, { "SET extra_float_digits = 3" }, { "RESET ALL" }, { "SHOW TimeZone" },
  { "SELECT current_setting('application_name'), id FROM @ WHERE owner = 1 ORDER BY id, owner" },
  { "SELECT say(#)" }, { "DROP TABLE IF EXISTS missing" }, { "DEALLOCATE ALL" }, { "DEALLOCATE s1" },
  { "DISCARD ALL" }, { "PREPARE s2 AS SELECT id FROM @ ORDER BY id, owner" },
  { "COPY (SELECT * FROM @ ORDER BY id, owner) TO STDOUT" },
  { "COPY (SELECT * FROM @ WHERE owner = # ORDER BY id, owner) TO STDOUT (FORMAT binary)" },
}
local FAULTS = {
  { "SELEC 1" }, { "SELECT * FROM missing" }, { "SELECT missing FROM @" }, { "SELECT 1; SELECT 2" },
  { "INSERT INTO @ (id, owner, note) VALUES (1, 1, 'twice')" }, { "UPDATE @ SET note = 1 / (id - id)" },
  { "SET TimeZone = 'Nowhere'" }, { "SELECT id FROM @ WHERE owner = $2", INT4, INT4 },
}
-- PostgreSQL's releases differ on whether a pipeline counts as a transaction block for some of these.
local AFTER_SYNC = {
  "BEGIN", "BEGIN", "BEGIN; SAVEPOINT a", "COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ", "CLOSE p1",
  "SET LOCAL TimeZone = 'Asia/Tokyo'", "DECLARE p2 CURSOR FOR SELECT id FROM item ORDER BY id",
  "COMMIT; BEGIN READ ONLY; COMMIT AND CHAIN",
}
local KINDS = { QUERIES, QUERIES, QUERIES, WRITES, WRITES, WRITES, CONTROL, CONTROL, CONTROL, OTHERS, OTHERS, FAULTS }
local STATEMENT_NAMES, PORTAL_NAMES = { "", "", "s1", "s2" }, { "", "", "p1", "p2" }

local function int16(number)
  return int32.encode(number):sub(3)
end

local function counted(list, encode)
  local bytes = int16(#list)
  for _, item in ipairs(list) do bytes = bytes .. encode(item) end
  return bytes
end

function sequence.query(text)
  return { "Q", text .. "\0", ("Query %q"):format(text) }
end

sequence.SYNC = { "S", "", "Sync" }
local FLUSH = { "H", "", "Flush" }

local Maker = {}
Maker.__index = Maker

function Maker:statement()
  local random = self.random
  local form = random(random(KINDS))
  local text = form[1]:gsub("@", random(sequence.TABLES)):gsub("#", random(6))
  return text, { unpack(form, 2) }
end

function Maker:parse(name)
  local text, types = self:statement()
  local declared = self.random(3) == 1 and types or {}
  self.types[name] = types
  return { "P", name .. "\0" .. text .. "\0" .. counted(declared, int32.encode),
    ("Parse %q %q types(%s)"):format(name, text, table.concat(declared, ",")) }
end

function Maker:value(type, is_binary)
  local number, odds = self.random(8), self.random(25)
  if odds == 1 then return int32.encode(-1), "NULL" end
  local shown = odds == 2 and "bad" or type == TEXT and "note " .. number or tostring(number)
  local bytes = is_binary and tonumber(shown) and (type == INT8 and "\0\0\0\0" or "") .. int32.encode(number) or shown
  return int32.encode(#bytes) .. bytes, shown
end

function Maker:bind(portal, statement)
  local random = self.random
  local types, formats, values, shown = random(30) == 1 and { INT4 } or self.types[statement] or {}, {}, {}, {}
  local has_binary = random(3) == 1
  for i, type in ipairs(types) do
    formats[i] = has_binary and random { 0, 1, 1 } or nil
    values[i], shown[i] = self:value(type, formats[i] == 1)
  end
  local results = random(12) == 1 and { 1, 0, 1 } or random { {}, { 0 }, { 1 } }
  return { "B", portal .. "\0" .. statement .. "\0" .. counted(formats, int16) .. counted(values, tostring)
    .. counted(results, int16), ("Bind %q to %q values(%s) formats(%s) results(%s)"):format(portal, statement,
    table.concat(shown, ","), table.concat(formats, ","), table.concat(results, ",")) }
end

local function named(type, what, kind, name)
  return { type, kind .. name .. "\0", ("%s %s %q"):format(what, kind, name) }
end

function Maker:execute(portal)
  local limit = self.random { 0, 0, 0, 1, 2, 3 }
  return { "E", portal .. "\0" .. int32.encode(limit), ("Execute %q limit %d"):format(portal, limit) }
end

function Maker:add(...)
  self.steps[#self.steps + 1] = { ... }
end

-- PostgreSQL 15 keeps the unnamed portal of a failed Query, and can crash if a client then executes that.
function Maker:query(text)
  self:add(sequence.query(text))
  self:add(named("C", "Close", "P", ""))
end

function Maker:plain_text()
  local text, types = self:statement()
  return types[1] and self.random(10) > 1 and self:plain_text() or text
end

local MOVES = {}

function MOVES.query(self)
  local texts = {}
  for i = 1, self.random { 1, 1, 1, 2, 3 } do texts[i] = self:plain_text() end
  self:query(table.concat(texts, "; "))
end

function MOVES.control(self)
  self:add(sequence.SYNC)
  self:query(self.random(AFTER_SYNC))
end

function MOVES.prepare(self)
  local name = self.random(STATEMENT_NAMES)
  self:add(self:parse(name))
  if self.random(2) == 1 then self:add(named("D", "Describe", "S", name)) end
end

-- What drivers send for one statement.
function MOVES.run(self)
  local random = self.random
  local statement, portal = random(STATEMENT_NAMES), random(PORTAL_NAMES)
  if not self.types[statement] or statement == "" and random(4) > 1 then self:add(self:parse(statement)) end
  if random(6) == 1 then self:add(named("D", "Describe", "S", statement)) end
  self:add(self:bind(portal, statement))
  if random(2) == 1 then self:add(named("D", "Describe", "P", portal)) end
  for _ = 1, random { 0, 1, 1, 1, 1, 1, 1, 2 } do self:add(self:execute(portal)) end
  self.portal = portal
end

function MOVES.resume(self)
  self:add(self:execute(self.portal or ""))
end

function MOVES.stray(self)
  local random = self.random
  local kind = random { "S", "P" }
  local name = random(kind == "S" and STATEMENT_NAMES or PORTAL_NAMES)
  self:add(random { named("C", "Close", kind, name), named("D", "Describe", kind, name),
    self:execute(random(PORTAL_NAMES)) })
end

function MOVES.copy_in(self)
  local random = self.random
  local text = ("COPY %s (id, owner, note) FROM STDIN"):format(random(sequence.TABLES))
  local data = ("4%d\t%s\tcopied\n5%d\t1\t\\N\n"):format(random(9), random { 2, 2, 3, 4, "bad" }, random(9))
  local cut = random(#data)
  local step = random(2) == 1 and { sequence.query(text) } or {
    { "P", "\0" .. text .. "\0\0\0", "Parse " .. text }, { "B", ("\0"):rep(8), "Bind" },
    { "E", ("\0"):rep(5), "Execute" },
  }
  -- PostgreSQL reports a bad row that precedes a CopyFail. The engine may not have sent that row on yet.
  local fails = not data:find "bad" and random(4) == 1
  table.insert(step, { "d", data:sub(1, cut), ("CopyData %q"):format(data:sub(1, cut)) })
  table.insert(step, { "d", data:sub(cut + 1), ("CopyData %q"):format(data:sub(cut + 1)) })
  table.insert(step, fails and { "f", "enough\0", "CopyFail" } or { "c", "", "CopyDone" })
  table.insert(step, sequence.SYNC)
  -- The unnamed statement must not stay a COPY, for which a later Execute would send no data.
  table.insert(step, named("C", "Close", "S", ""))
  table.insert(step, named("C", "Close", "P", ""))
  table.insert(step, sequence.SYNC)
  self.types[""] = nil
  self:add(unpack(step))
end

local MIX = { "query", "query", "query", "control", "prepare", "run", "run", "run", "run", "run", "run", "resume",
  "stray", "copy_in" }

-- Returns the steps of sequence `number` of a seed.
function sequence.make(seed, number)
  local random = new_random(seed * 1000003 + number * 7919)
  for _ = 1, 3 do random(2) end
  local self = setmetatable({ random = random, steps = {}, types = {} }, Maker)
  for _ = 1, 2 + random(8) do
    MOVES[random(MIX)](self)
    local ending = random { sequence.SYNC, sequence.SYNC, sequence.SYNC, FLUSH, false, false }
    if ending then self:add(ending) end
  end
  return self.steps
end

return sequence
