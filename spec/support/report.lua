-- Busted's plain report, followed by the slow files and the line `N passed, N failed`.
local busted = require "busted"
local plain = require "busted.outputHandlers.plainTerminal"

local SLOW_SECONDS = 15

return function(options)
  local handler, started, slow = plain(options), 0, {}
  busted.subscribe({ "file", "start" }, function()
    started = os.time()
    return nil, true
  end)
  busted.subscribe({ "file", "end" }, function(file)
    local seconds = os.time() - started
    if seconds >= SLOW_SECONDS then slow[#slow + 1] = ("%s took %d s"):format(file.name, seconds) end
    return nil, true
  end)
  busted.subscribe({ "exit" }, function()
    for _, line in ipairs(slow) do print(line) end
    print(("%d passed, %d failed"):format(handler.successesCount, handler.failuresCount + handler.errorsCount))
    return nil, true
  end)
  return handler
end
