-- Turns off the Lua module's reuse of coroutines in this worker, as `lua_thread_cache_max_entries 0` would.
--
-- Debian's module hands an ended request's coroutine to the next request, and LuaJIT's lua_resetthread leaves that
-- coroutine's upvalues open. After a client abort deep inside a statement they point far above the top of its stack.
-- The collector then reads freed memory, or the trace compiler overruns a buffer, and the worker crashes. A library
-- cannot set a directive, and the module has no call for this, so its two lists are emptied in place.
local context = require "moonshard.nginx.context"
local ffi = require "ffi"

ffi.cdef [[
  typedef struct moonshard_ngx_queue { struct moonshard_ngx_queue *prev, *next; } moonshard_ngx_queue;
  typedef struct { uint32_t signature; void *connection, **contexts, **main_confs; } moonshard_ngx_request;
  extern uintptr_t moonshard_lua_module_index __asm__("ngx_http_lua_module");
]]

local thread_cache = {}

-- `free_lua_threads` and `cached_lua_threads` are neighbours near the end of the module's main configuration. Their
-- place depends on the version: they start at word 50 in 0.10.23 and at word 49 in 0.10.28, or four words sooner
-- without PCRE.
local FIRST_WORD, LAST_WORD = 45, 50
-- In these versions the words around them are counts, flags, or pointers that are valid for the worker's life. In any
-- other, even to follow such a word could crash. Read `ngx_http_lua_main_conf_s` before you add a version.
local FIRST_VERSION, LAST_VERSION = 10023, 10031
local LOWEST_ADDRESS, HIGHEST_ADDRESS = 2 ^ 20, 2 ^ 48

local is_disabled = false

local function is_address(pointer)
  local value = ffi.cast("uintptr_t", pointer)
  return value >= LOWEST_ADDRESS and value < HIGHEST_ADDRESS
end

local function is_queue(queue)
  return is_address(queue.prev) and is_address(queue.next) and queue.prev.next == queue and queue.next.prev == queue
end

---Call it in a request or timer, before the first wait.
function thread_cache.disable()
  if is_disabled or ngx.config.subsystem ~= "http" then return end
  is_disabled = true
  if ngx.config.ngx_lua_version < FIRST_VERSION or ngx.config.ngx_lua_version > LAST_VERSION then return end
  local request = ffi.cast("moonshard_ngx_request *", context.address()) --[[@as any]]
  local words = ffi.cast("void **", request.main_confs[ffi.C.moonshard_lua_module_index]) --[[@as any]]
  for word = FIRST_WORD, LAST_WORD do
    local lists = ffi.cast("moonshard_ngx_queue *", words + word) --[[@as any]]
    if is_queue(lists) and is_queue(lists + 1) then
      for i = 0, 1 do lists[i].prev, lists[i].next = lists + i, lists + i end
      return
    end
  end
end

return thread_cache
