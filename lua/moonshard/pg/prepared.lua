-- Which statements one connection keeps prepared on its server. Nothing here does I/O.
local fixed_layout = require "moonshard.util.fixed_layout"
local random = require "moonshard.ffi.random"

local prepared = {}

---@class moonshard.PreparedLimits
---@field threshold integer a text is prepared at this sighting; 0 for never
---@field count integer
---@field bytes integer of text

local THRESHOLD, COUNT, BYTES = 5, 256, 2 ^ 20
local MOST_LOSSES = 3
local LONGEST_TEXT, SIGHTING_WINDOW = 8192, 1024
-- A literal such as 'now' gets its value when the statement is parsed, so such a text is never prepared. The last
-- three patterns find other ways to spell it: E'\x6eow', U&'\006eow', and a literal continued on the next line.
local MOMENTS = { "now[^(%a]", "today", "tomorrow", "yesterday", "\\", "u&'", "'%s*[\r\n-].*'" }

-- A source's connections count together, so that a large pool warms up as fast as a small one.
local sightings_on = setmetatable({}, { __mode = "k" })

---@class moonshard.Prepared
---@field key string
---@field name string
---@field epoch integer what the engine knew of the schema then
---@field used_at integer
---@field guard? string the name of a statement that the server rejects once a table's columns change
---@field run? string the messages that run or validate it, if it has no parameters
---@field must_succeed? boolean it is dropped when it fails, since its next run would take this one to have passed
---@field columns? moonshard.ResultColumn[] once the server has accepted it

local new_entry = fixed_layout "key name epoch used_at guard run must_succeed columns"

---@class moonshard.PreparedCache
---@field limits moonshard.PreparedLimits
---@field prefix string of its names. It is random: behind a pooler, other clients' statements are on the server too.
---@field sightings { count: integer, of: table<string, integer> }
---@field entries table<string, moonshard.Prepared>
---@field count integer
---@field bytes integer
---@field clock integer
---@field has_new boolean
---@field losses integer how often the server has turned out to lack its statements
---@field unwanted string[] names that the server has yet to close
local Cache = {}
Cache.__index = Cache

---@param source moonshard.Source
---@return moonshard.PreparedCache? cache nil if the source prepares nothing
function prepared.new(source)
  local given = source.prepared or {}
  local limits = {
    threshold = given.threshold or THRESHOLD, count = given.count or COUNT, bytes = given.bytes or BYTES,
  }
  if source.pgbouncer or limits.threshold == 0 or limits.count == 0 or limits.bytes == 0 then return nil end
  sightings_on[source] = sightings_on[source] or { count = 0, of = {} }
  return setmetatable({
    limits = limits, sightings = sightings_on[source], entries = {}, count = 0, bytes = 0, clock = 0, has_new = false,
    losses = 0, unwanted = {}, prefix = "moonshard_" .. random.uuid(4, false) .. "_",
  }, Cache)
end

---@param entry moonshard.Prepared
function Cache:drop(entry)
  if self.entries[entry.key] ~= entry then return end
  self.entries[entry.key], self.count, self.bytes = nil, self.count - 1, self.bytes - #entry.key
  table.insert(self.unwanted, entry.name)
  self.unwanted[#self.unwanted + 1] = entry.guard
end

---@param key string
---@param epoch integer
---@return moonshard.Prepared?
function Cache:find(key, epoch)
  local entry = self.entries[key]
  if not entry or not entry.columns then return nil end
  if entry.epoch ~= epoch then return self:drop(entry) end
  self.clock = self.clock + 1
  entry.used_at = self.clock
  return entry
end

local function may_name_a_moment(sql)
  local start = sql:find "'" or sql:find "%$%D"
  if not start then return false end
  local rest = sql:sub(math.max(1, start - 2)):lower()
  for _, pattern in ipairs(MOMENTS) do
    if rest:find(pattern) then return true end
  end
  return false
end

local function is_frequent(self, key)
  local sightings = self.sightings
  local seen = (sightings.of[key] or 0) + 1
  if seen == 1 then
    if sightings.count == SIGHTING_WINDOW then sightings.count, sightings.of = 0, {} end
    sightings.count = sightings.count + 1
  end
  sightings.of[key] = seen
  return seen >= self.limits.threshold
end

local function is_overfull(self)
  return self.count > self.limits.count or self.bytes > self.limits.bytes
end

---Counts a use of a text that `find` did not have. A full cache takes at most one new entry per round trip.
---@param key string
---@param epoch integer
---@param sql string
---@return moonshard.Prepared? entry if the caller is now to prepare it
function Cache:admit(key, epoch, sql)
  if #key > LONGEST_TEXT or self.entries[key] or not is_frequent(self, key) then return nil end
  if is_overfull(self) or self.losses >= MOST_LOSSES then return nil end
  if may_name_a_moment(sql) then
    self.sightings.of[key] = -math.huge
    return nil
  end
  self.clock = self.clock + 1
  local entry = new_entry { key = key, name = self.prefix .. self.clock, epoch = epoch, used_at = self.clock }
  self.entries[key], self.count, self.bytes, self.has_new = entry, self.count + 1, self.bytes + #key, true
  return entry
end

---Call between round trips. Drops what the server did not accept, then the least recently used.
function Cache:settle()
  if not self.has_new then return end
  self.has_new = false
  for _, entry in pairs(self.entries) do
    if not entry.columns then self:drop(entry) end
  end
  while is_overfull(self) do
    local oldest
    for _, entry in pairs(self.entries) do
      if not oldest or entry.used_at < oldest.used_at then oldest = entry end
    end
    self:drop(oldest)
  end
end

---The server does not know a statement. If that keeps happening, a pooler is changing the server. Nothing more is
---prepared then, since each statement would be left behind on a server that others use.
---@param entry moonshard.Prepared
function Cache:note_loss(entry)
  if self.entries[entry.key] ~= entry then return end
  self.losses = self.losses + 1
  for _, each in pairs(self.entries) do self:drop(each) end
end

---The server has deallocated everything.
function Cache:clear()
  self.entries, self.count, self.bytes, self.unwanted = {}, 0, 0, {}
end

return prepared
