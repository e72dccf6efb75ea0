-- A cache bounded in bytes. It keeps two generations, so a hit costs one lookup and what is in use survives.
local new_table = require "table.new"

---@class moonshard.Cache
---@field young table<string, table> a hit here needs no call
---@field private old table<string, table>
---@field recent table[]|false some young entries by hash, each with its `key`
---@field private bytes integer of the young generation
---@field private limit integer
local Cache = {}
Cache.__index = Cache

---@param max_bytes integer
---@return moonshard.Cache
function Cache.new(max_bytes)
  return setmetatable({ young = {}, old = {}, recent = false, bytes = 0, limit = max_bytes / 2 }, Cache)
end

---@private
function Cache:charge(bytes)
  if self.bytes + bytes > self.limit then
    self.young, self.old, self.recent, self.bytes = {}, self.young, false, 0
  end
  self.bytes = self.bytes + bytes
end

---@param key string
---@param entry { bytes: integer } its own weight, without the key
function Cache:put(key, entry)
  local bytes = entry.bytes + #key
  if bytes > self.limit / 2 then return end
  self:charge(bytes)
  self.young[key] = entry
end

---Adds to the weight of an entry that was just looked up.
---@param entry { bytes: integer }
---@param bytes integer
---@return boolean allowed false if the entry would get too heavy
function Cache:grow(entry, bytes)
  if entry.bytes + bytes > self.limit / 4 then return false end
  entry.bytes = entry.bytes + bytes
  self:charge(bytes)
  return true
end

---@param key string
---@return table?
function Cache:get(key)
  local entry = self.young[key]
  if entry then return entry end
  entry = self.old[key]
  if entry then self:put(key, entry) end
  return entry
end

---Lets `recent` find an entry by a hash of its key, as making the key a Lua string costs more than the rest of a hit.
---@param hash integer from 1 to `hashes`
---@param hashes integer
---@param key string
---@param entry table what `get` has just given for the key, or else it is not noted
function Cache:note_recent(hash, hashes, key, entry)
  if self.young[key] ~= entry then return end
  -- An array of full size, so that one trace serves every hash.
  self.recent = self.recent or new_table(hashes + 1, 0)
  -- Two keys with one hash would push each other out on every use, so the second takes the next place.
  local first = self.recent[hash]
  self.recent[first and first.key ~= key and hash + 1 or hash], entry.key = entry, key
end

return Cache
