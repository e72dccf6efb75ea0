-- SNOWFLAKE: rising 64-bit ids made of 41 bits of time, 10 of worker and 12 of sequence.
local plugin = require "moonshard.plugin"

local NOVEMBER_2016 = 1477958400000
local LEAST_SPREAD = 256

-- Each millisecond's sequence starts below the spread. A power of two keeps `id % 2`, `id % 4` and so on balanced.
local function spread_covering(offset)
  local spread = LEAST_SPREAD
  while spread <= offset do spread = spread * 2 end
  return spread
end

-- Release 0.1.0 takes no lease, and may still run on this host, as old nginx workers do after a reload. Its state file
-- shows which worker id it uses, and that one is then not asked for.
local function wanted_worker(directory, worker)
  local file = worker and io.open(("%s/moonshard-snowflake-%d"):format(directory, worker), "r+")
  if not file then return worker end
  io.close(file)
  return nil
end

return {
  kind = "key_generator",
  name = "SNOWFLAKE",
  props = {
    ["worker-id"] = { type = "integer", min = 0, max = 1023 },
    ["epoch"] = { type = "integer", min = 0, default = NOVEMBER_2016 },
    ["max-tolerate-time-difference-milliseconds"] = { type = "integer", min = 0, default = 10 },
    ["max-vibration-offset"] = { type = "integer", min = 0, max = 4095, default = LEAST_SPREAD - 1 },
    ["state-directory"] = { type = "string", default = "/dev/shm" },
  },
  new = function(props)
    local directory = props["state-directory"]
    -- Processes with different working directories would each find a file of their own.
    if not directory:find("^/%Z*$") then error("state-directory must be an absolute path", 0) end
    return {
      epoch = props.epoch,
      next = plugin.snowflake {
        prefix = directory .. "/moonshard-snowflake-user",
        worker = props["worker-id"] or 0,
        lease = function(holder, now)
          return plugin.lease_worker_id(holder, now, wanted_worker(directory, props["worker-id"]))
        end,
        epoch = props.epoch,
        spread = spread_covering(props["max-vibration-offset"]),
        tolerance = props["max-tolerate-time-difference-milliseconds"],
      },
    }
  end,
}
