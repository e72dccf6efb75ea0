-- A cache bounded in bytes. It keeps two generations, so a hit costs one lookup and what is in use survives.

---@class moonshard.Cache
---@field young table<string, table> a hit here needs no call
---@field private old table<string, table>
---@field private recent_keys string[] by hash
---@field private recent_entries table[]
---@field private bytes integer of the young generation
---@field private limit integer
local Cache = {}
Cache.__index = Cache

---@param max_bytes integer
---@return moonshard.Cache
function Cache.new(max_bytes)
  local cache = { young = {}, old = {}, recent_keys = {}, recent_entries = {}, bytes = 0, limit = max_bytes / 2 }
  return setmetatable(cache, Cache)
end

---@private
function Cache:charge(bytes)
  if self.bytes + bytes > self.limit then
    self.young, self.old, self.bytes = {}, self.young, 0
    self.recent_keys, self.recent_entries = {}, {}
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

---Finds an entry by a hash of its key. Making the key a Lua string would cost more than all the rest of a hit.
---@param hash integer
---@param is_key fun(key: string): boolean
---@return table?
function Cache:recent(hash, is_key)
  local key = self.recent_keys[hash]
  return key and is_key(key) and self.recent_entries[hash] or nil
end

---@param hash integer one of a few thousand
---@param key string
---@param entry table what `get` has just given for the key, or else it is not noted
function Cache:note_recent(hash, key, entry)
  if self.young[key] == entry then self.recent_keys[hash], self.recent_entries[hash] = key, entry end
end

return Cache
