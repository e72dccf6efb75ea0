-- Stands in for the database, where a test is about the counter alone: it grants any worker id for ever.
local worker_ids = require "moonshard.util.worker_ids"

local fake = {}

function fake.lease(_, _, now, wanted)
  return { worker = wanted or 5, first = now, last = 2 ^ 52 }
end

function fake.with(fn, ...)
  return worker_ids.with(fake, fn, ...)
end

return fake
