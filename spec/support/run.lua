-- Starts busted inside the interpreter, so that specs find modules as users' scripts do.
local passed, caught = pcall(require "busted.runner", { standalone = false })
-- Busted signals failed specs, which it has already reported, by raising nil.
if caught ~= nil then error(caught, 0) end
os.exit(passed and 0 or 1, true)
