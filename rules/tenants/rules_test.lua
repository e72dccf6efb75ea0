-- A rule test in Lua, for what would be tedious to list.
local function spreads_tenants_evenly(session)
  local count = { ["ds_0.task"] = 0, ["ds_1.task"] = 0 }
  for tenant = 1, 100 do
    session.vars.tenant = tenant
    local node = assert(session:plan "SELECT * FROM task").nodes[1]
    count[node] = count[node] + 1
  end
  assert(count["ds_0.task"] == 50, "ds_0 should have half of the tenants")
end

return { tests = { { name = "tenants are spread evenly", run = spreads_tenants_evenly } } }
