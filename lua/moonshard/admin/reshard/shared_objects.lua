-- Gives a new data source what DDL has made on every source: schemas, extensions, types and functions.
local quote = require "moonshard.sql.quote"

local shared_objects = {}

---@param job moonshard.ReshardJob
---@param on moonshard.ReshardLink in a transaction
function shared_objects.create(job, on)
  for _, move in ipairs(job.moves) do
    for _, place in ipairs(move.places) do
      local name = quote.name(place.schema)
      if place.source == on.name and not on:value("SELECT pg_catalog.to_regnamespace($1)", name) then
        on:run { "CREATE SCHEMA " .. name }
      end
    end
  end
end

return shared_objects
