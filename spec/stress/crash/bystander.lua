-- Live traffic for the crash test, with recovery on a fast timer. Prints each transfer's outcome.
-- Usage: bystander.lua RULES FILE. It runs for as long as the file exists.
local bank = require "spec.stress.crash.bank"
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"

local engine = assert(moonshard.load(arg[1]))
local id = 0
repeat
  id = id - 1
  local rows, _, sqlstate = engine:query(bank.transfer(id, bank.BYSTANDERS, 1))
  print(id, rows and "ok" or sqlstate)
  host.sleep(0.05)
until not os.rename(arg[2], arg[2])
