-- Where the running code is: in which request, and whether it may wait there.
local base = require "resty.core.base"
local ffi = require "ffi"

local context = {}

local get_phase, uintptr = ngx.get_phase, ffi.typeof("uintptr_t")

local HAS_SOCKETS = {
  server_rewrite = true, rewrite = true, access = true, precontent = true, content = true, preread = true,
  timer = true, ssl_cert = true, ssl_client_hello = true, ssl_session_fetch = true,
}

---The address of the running request or timer. Once that has ended, another may have the same one.
---@return number? address
function context.address()
  local request = base.get_request()
  return request and tonumber(ffi.cast(uintptr, request))
end

---@return table? identity of the running request or timer, never that of another
function context.request()
  return base.get_request() and ngx.ctx
end

---@return string? why the caller cannot wait for a socket
function context.obstacle()
  local phase = get_phase()
  if not HAS_SOCKETS[phase] then
    return ("nginx has no sockets in the %s phase: run this in a request handler or in ngx.timer.at"):format(phase)
  end
end

---@param thread thread one of the running request's: for one of an ended request, nginx reads freed memory
---@return boolean
function context.has_ended(thread)
  local phase = get_phase()
  if HAS_SOCKETS[phase] then return coroutine.status(thread) == "dead" end
  return phase == "log"
end

return context
