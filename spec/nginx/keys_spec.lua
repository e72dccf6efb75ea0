local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local RULES = [[
dataSources:
  ds: {url: "%s"}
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
  local state, server, database

  local function start(options)
    options.rules = RULES:format(postgres.shared():url(database), state)
    server = nginx.start(options)
  end

  before_each(function()
    state, database = process.make_folder(), postgres.shared():fresh_database()
    process.run { "chmod", "1777", state }
  end)
  after_each(function()
    if server then server:stop() end
    process.remove_folder(state)
  end)

  it("differ between an old and a new worker, which share one lease", function()
    start { init = 'assert(engine:plan("INSERT INTO item (a) VALUES (1)"))', http = "lua_shared_dict flags 1m;" }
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
    assert.equal(1, #postgres.shared():query(database, "TABLE moonshard.worker_lease_v1").rows)
  end)

  it("come in a phase without sockets, once a timer has leased a worker id", function()
    start { http = [[
      init_worker_by_lua_block { package.loaded.refusal = select(2, engine:next_key("item")) }
      log_by_lua_block { package.loaded.logged_key = engine:next_key("item") }
    ]] }
    assert.matches("no worker id yet.*init_worker phase", server:run(function() return package.loaded.refusal end))
    nginx.eventually("a key", function() return server:run(function() return package.loaded.logged_key end) end)
  end)
end)
