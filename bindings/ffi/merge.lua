-- A heap of sorted inputs: fed with batches, it gives their rows back as batches in one order.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local merge = {
  BYTES = core.MS_SORT_BYTES,
  INTEGER = core.MS_SORT_INTEGER,
  DECIMAL = core.MS_SORT_DECIMAL,
  MOMENT = core.MS_SORT_MOMENT,
}

local BATCH_SIZE = 64 * 1024

---@type any, any, any, any, any
local new_state, new_keys, new_inputs, new_values, new_heap =
  ffi.typeof("ms_merge"), ffi.typeof("ms_merge_key[?]"), ffi.typeof("ms_merge_input[?]"),
  ffi.typeof("ms_sort_value[?]"), ffi.typeof("int32_t[?]")
local output = buffer.new()

---@class moonshard.Heap
---@field state any
---@field arrays any[] keeps alive what `state` points to
---@field [integer] string each input's batch, likewise
local Heap = {}
Heap.__index = Heap

---@param input_count integer
---@param width integer the number of columns
---@param keys moonshard.MergeKey[]
---@param kinds integer[] how each key compares
---@return moonshard.Heap
function merge.heap(input_count, width, keys, kinds)
  local arrays = { new_keys(#keys), new_inputs(input_count), new_values(input_count * #keys), new_heap(input_count) }
  for i, key in ipairs(keys) do
    local native = arrays[1][i - 1]
    native.column, native.kind = key.column - 1, kinds[i]
    native.descending, native.nulls_first = key.descending or false, key.nulls_first or false
  end
  local state = new_state(arrays[1], arrays[2], arrays[3], arrays[4], width, #keys)
  return setmetatable({ state = state, arrays = arrays }, Heap)
end

local function check(ok)
  if not ok then errors.raise("protocol_violation", "a sort key is not written as PostgreSQL writes its type") end
end

---@param input integer from 1; new, or the one that starved
---@param bytes string at least one row
function Heap:feed(input, bytes)
  self[input] = bytes
  check(core.ms_merge_feed(self.state, input - 1, bytes, #bytes))
end

---@return moonshard.Batch? batch nil when no rows are left
---@return integer? starved the input to feed before the next call, unless it has ended
function Heap:take()
  local state = self.state
  if state.heap_size == 0 then return nil end
  local first = state.inputs[state.heap[0]]
  local capacity = math.max(BATCH_SIZE, first.stop - first.at)
  check(core.ms_merge_fill(state, (output:reserve(capacity)), capacity))
  local bytes = output:commit(state.size):get()
  if capacity > BATCH_SIZE then output:free() end
  return { bytes = bytes, count = state.rows }, state.starved >= 0 and state.starved + 1 or nil
end

return merge
