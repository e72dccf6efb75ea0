-- Sends a sequence of messages to a server, and writes down each with its replies, one to a line.
local raw_client = require "spec.support.raw_client"

local trace = {}

-- The replies that end the answer to each type of message. Other types have no answer.
local ENDS = { P = "1E", B = "2E", D = "TnE", E = "CIsE", C = "3E", Q = "Z", S = "Z" }

local function printable(bytes)
  return (bytes:gsub("[^ -~]", function(byte) return "\\" .. byte:byte() end))
end

local function field(body, code)
  return ("\0" .. body):match("%z" .. code .. "(%Z*)")
end

local SHOWN = {}

-- The engine does not name a column's table.
function SHOWN.T(body)
  return (body:sub(3):gsub("(%Z*)%z......(............)", "%1 %2 "))
end

function SHOWN.E(body)
  return field(body, "V") .. " " .. field(body, "C")
end

function SHOWN.N(body)
  return SHOWN.E(body) .. " " .. field(body, "M")
end

-- The engine binds, describes and runs a portal in one round trip. So an error may come earlier or later among those
-- replies than in PostgreSQL, and after other rows.
local function forget_portal_replies(replies)
  while replies[1] and replies[#replies].line:find "^[2TnDGHd] " do replies[#replies] = nil end
end

local function read_answer(client, type, replies, story)
  local parameters = {}
  repeat
    local ok, kind, body = pcall(client.read, client)
    if not (ok and kind) then error(("%s after\n%s"):format(kind or "closed", table.concat(story, "\n"))) end
    local line = kind .. " " .. printable(SHOWN[kind] and SHOWN[kind](body) or body)
    local detail = kind == "E" and (" %s %s"):format(field(body, "M"), field(body, "W") or "") or ""
    story[#story + 1] = "    " .. line .. detail
    if kind == "E" and type ~= "P" then forget_portal_replies(replies) end
    -- This warning is about PostgreSQL's own bookkeeping.
    if not line:find "^N WARNING 01000 skipping cleanup" then
      table.insert(kind == "S" and parameters or replies, { line = line, at = #story })
    end
    if kind == "Z" then client.has_failed = body == "E" end
    client.skips = kind == "E" and type ~= "Q" and type ~= "S"
  until ENDS[type]:find(kind, 1, true)
  -- ParameterStatus messages come in no particular order.
  table.sort(parameters, function(a, b) return a.line < b.line end)
  table.move(parameters, 1, #parameters, #replies + 1, replies)
end

-- It waits for the replies after each step that ends in Flush, Sync or Query, so a server that holds them back fails.
-- Returns the replies to compare, and the lines of the whole story. A reply has its `line`, and is `at` one of those.
function trace.of(client, steps)
  local replies, story, unsent, unanswered = {}, {}, {}, {}
  for _, step in ipairs(steps) do
    for _, message in ipairs(step) do
      -- In a failed block the engine cannot ask a server about a statement that it has not described before.
      if not (client.has_failed and message[1] == "D") then
        unsent[#unsent + 1], unanswered[#unanswered + 1] = raw_client.message(message[1], message[2]), message
      end
    end
    if step[#step][1]:find "[HSQ]" then
      client:send(table.concat(unsent))
      for _, message in ipairs(unanswered) do
        local type = message[1]
        story[#story + 1] = message[3]
        if ENDS[type] and (type == "S" or not client.skips) then read_answer(client, type, replies, story) end
      end
      unsent, unanswered = {}, {}
    end
  end
  return replies, story
end

return trace
