-- Three fresh databases for each spec of `moonshard reshard`, owned by a role that is no superuser.
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local reshard = require "moonshard.admin.reshard"
local resharding = require "moonshard.exec.record.resharding"

local fixture = { CONTENTS = [[SELECT string_agg(t::text, ';' ORDER BY t::text COLLATE "C") FROM %s t]] }

local await_engines, server, engines = resharding.await_engines, nil, {}

function fixture.setup()
  if not server then postgres.shared():query("postgres", "CREATE ROLE reshard_owner LOGIN PASSWORD 'secret'") end
  server, fixture.folder = postgres.shared(), process.make_folder()
  -- No engine is in mid-statement here, so the seconds in which engines notice a resharding are not waited for.
  resharding.await_engines = function() end
end

function fixture.teardown()
  resharding.await_engines = await_engines
  process.remove_folder(fixture.folder)
end

function fixture.before_each()
  engines, fixture.databases = {}, { server:fresh_database(), server:fresh_database(), server:fresh_database() }
  for i, name in ipairs(fixture.databases) do
    fixture.direct(i, ("ALTER DATABASE %s OWNER TO reshard_owner"):format(name))
  end
end

function fixture.after_each()
  for _, engine in ipairs(engines) do engine:close() end
end

-- As if the engines' seconds of trust had passed.
function fixture.let_notice()
  for _, engine in ipairs(engines) do
    local pair = engine.current.switchover
    for _, each in ipairs(pair and { pair.old, pair.new } or { engine.current }) do
      for source in pairs(each.records.reviewed_at) do each.records.reviewed_at[source] = -math.huge end
    end
  end
end

-- `tables` lists each table with its sharding column, as in "author.id post.author_id".
function fixture.by_mod(count, tables, rest)
  local lines = { "- !SHARDING", "  shardingAlgorithms:",
    ("    m: {type: MOD, props: {sharding-count: %d}}"):format(count), "  autoTables:" }
  for name, column in tables:gmatch "(%w+)%.(%S+)" do
    lines[#lines + 1] = ("    %s: {shardingStrategy: {standard: {shardingColumn: %s, shardingAlgorithmName: m}}}")
      :format(name, column)
  end
  return table.concat(lines, "\n") .. "\n" .. (rest or "")
end

-- `sources` is their count, or the numbers of their databases. The first database is called ds_0.
function fixture.open(name, sources, rules, previous)
  local lines = { previous and "previous: " .. previous or "", "dataSources:" }
  for _, i in ipairs(type(sources) == "table" and sources or { unpack({ 1, 2, 3 }, 1, sources) }) do
    lines[#lines + 1] = ("  ds_%d: {url: 'postgresql://reshard_owner:secret@%s:%d/%s'}"):format(i - 1, server.host,
      server.port, fixture.databases[i])
  end
  local text = table.concat(lines, "\n") .. (rules and "\nrules:\n" .. rules or "\n")
  engines[#engines + 1] = assert(moonshard.load(process.write_file(fixture.folder .. "/" .. name, text)))
  return engines[#engines]
end

function fixture.value(engine, sql)
  return select(2, next(assert(engine:query(sql))[1]))
end

function fixture.contents(engine, name)
  return fixture.value(engine, fixture.CONTENTS:format(name))
end

-- The first value that a superuser gets from one of the databases.
function fixture.direct(i, sql)
  return (server:query(fixture.databases[i], sql).rows[1] or {})[1]
end

function fixture.options(more)
  more = more or {}
  more.say, more.progress = more.say or function() end, more.progress or function() end
  return more
end

function fixture.refusal(engine)
  return postgres.failure_of(reshard.run, engine, fixture.options()).message
end

function fixture.verifies(name)
  local outcome = process.run { "build/moonshard", "verify", fixture.folder .. "/" .. name }
  assert(outcome.status == 0, outcome.stdout .. outcome.stderr)
end

function fixture.leftovers(i)
  return fixture.direct(i, "SELECT count(*) FROM pg_namespace WHERE nspname ~ '^moonshard_(new|old|log)_'")
end

return fixture
