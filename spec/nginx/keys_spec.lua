local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local RULES = [[
dataSources:
  ds: {url: "postgresql://127.0.0.1:1/ds"}
rules:
- !SHARDING
  tables:
    item: {actualDataNodes: ds.item, keyGenerateStrategy: {column: id, keyGeneratorName: ids}}
  keyGenerators:
    ids: {type: SNOWFLAKE, props: {state-directory: "%s"}}
]]

local function make_ids(workers)
  ngx.shared.flags:incr("started", 1, 0)
  repeat ngx.sleep(0.001) until ngx.shared.flags:get("started") == workers
  local ids = {}
  for i = 1, 50000 do ids[i] = assert(engine:next_key("item")) end
  return ngx.worker.id(), ngx.worker.pid(), ids
end

describe("snowflake ids in nginx", function()
  for _, init in ipairs { "", 'assert(engine:next_key("item"))' } do
    it("differ between an old and a new worker" .. (init == "" and "" or ", when the master made the file"), function()
      local state, server = process.make_folder(), nil
      finally(function()
        if server then server:stop() end
        process.remove_folder(state)
      end)
      process.run { "chmod", "1777", state }
      server = nginx.start { rules = RULES:format(state), init = init, http = "lua_shared_dict flags 1m;" }
      local old = server:begin(make_ids, 2)
      nginx.eventually("it began", function()
        return server:run(function() return ngx.shared.flags:get("started") end)
      end)
      server:reload()
      local new_id, new_pid, new_ids = server:run(make_ids, 2)
      local old_id, old_pid, old_ids = old:results()
      assert.equal(old_id, new_id)
      assert.not_equal(old_pid, new_pid)
      local seen, count = {}, 0
      for _, ids in ipairs { old_ids, new_ids } do
        for _, id in ipairs(ids) do count, seen[id] = count + (seen[id] and 0 or 1), true end
      end
      assert.equal(100000, count)
    end)
  end
end)
