-- wrk's script for the soak. Its arguments: a file for the responses, and the first token.
-- luacheck: globals init request response, read globals wrk
local MIX = { { "read", 760 }, { "merge", 100 }, { "write", 120 }, { "forget", 6 }, { "kill", 10 }, { "timeout", 4 } }

local kinds, responses, token = {}, nil, nil

function init(arguments)
  responses, token = assert(io.open(arguments[1], "a")), tonumber(arguments[2])
  responses:setvbuf("line")
  for _, share in ipairs(MIX) do
    for _ = 1, share[2] do kinds[#kinds + 1] = share[1] end
  end
  math.randomseed(token)
end

function request()
  token = token + 1
  return wrk.format("GET", ("/soak/%s/%d"):format(kinds[math.random(#kinds)], token))
end

function response(status, _, body)
  responses:write(status == 200 and body:gsub("\n", " ") or "status 0 " .. status, "\n")
end
