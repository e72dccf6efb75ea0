-- Reports a slow statement on one line, without any of its values.
local errors = require "moonshard.util.errors"
local parse = require "moonshard.ffi.parse"

local slow_log = {}

-- nginx cuts a log line at 2,048 bytes, its own prefix included.
local LONGEST = 1500
local IS_VALUE = { number = true, string = true, junk = true }
local IS_TRUTH = { ["true"] = true, ["false"] = true }

-- Tokens rather than slots, since a bit string or a U&'' string has no slot. Comments are no tokens.
local function masked(sql)
  local tokens, parts, length = parse.tokens(sql), {}, 0
  for i = 1, tokens.n do
    local text = sql:sub(tokens.start[i] + 1, tokens.stop[i])
    if IS_VALUE[tokens.kind[i]] or IS_TRUTH[text:lower()] then text = "?" end
    if i > 1 and tokens.start[i] > tokens.stop[i - 1] then text = " " .. text end
    length = length + #text
    if length > LONGEST then return table.concat(parts) .. " ..." end
    parts[i] = text
  end
  return table.concat(parts)
end

-- A quoted name can hold any character, and some log readers also break lines at Unicode's separators.
local function on_one_line(text)
  return (text:gsub("%c", " "):gsub("\194[\128-\159]", " "):gsub("\226\128[\168\169]", " "))
end

local function report(generation, sql, seconds, failure)
  generation.meter.slow = generation.meter.slow + 1
  -- Where the text cannot be scanned, there is no telling what is a value.
  local scanned, text = pcall(masked, sql)
  local line = ("moonshard: slow statement: %.1f ms, %s: %s"):format(seconds * 1000,
    errors.is(failure) and "failed with " .. failure.sqlstate or "ok", scanned and on_one_line(text) or "(unreadable)")
  -- The statement may have committed, so a faulty logger must not make it look failed.
  local warn = generation.pools.host.warn
  local logged, fault = pcall(generation.options.log or warn, line)
  if not logged then warn("moonshard: the log function failed: " .. on_one_line(tostring(fault))) end
end

---Call when a statement is over.
---@param generation moonshard.Generation
---@param sql string
---@param started number
---@param failure any
function slow_log.note(generation, sql, started, failure)
  local threshold = generation.rules.limits.slow_statement
  local seconds = threshold and generation.pools.host.now() - started
  if seconds and seconds * 1000 >= threshold then report(generation, sql, seconds, failure) end
end

return slow_log
