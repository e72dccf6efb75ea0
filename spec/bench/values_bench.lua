-- Reads 10,000 rows with jsonb and arrays as Lua values in nginx: engine:query beside pgmoon, on one database.
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"

local PGMOON = os.getenv("PGMOON")
if not (PGMOON and io.open(PGMOON .. "/pgmoon/init.lua")) then
  print("decoded values in nginx: not run, since PGMOON does not name a copy of github.com/leafo/pgmoon")
  return
end

local ROWS, ROUNDS, READS = 10000, tonumber(os.getenv("ROUNDS")) or 7, 3

local FILL = [[
CREATE TABLE event AS SELECT i AS id, ARRAY[i, i + 1, i * 7, -i] AS scores, ARRAY['new', 'a b', md5(i::text)] AS tags,
  jsonb_build_object('user', jsonb_build_object('id', i, 'name', md5(i::text)), 'paid', i %% 2 = 0, 'note', NULL,
    'total', round(i / 7.0, 2),
    'items', jsonb_build_array(jsonb_build_object('sku', 'a' || i, 'count', 2), 'gift')) AS doc
FROM generate_series(1, %d) i]]

local READERS = [[
  package.path = %q .. "/?.lua;" .. package.path
  local pgmoon, source = require "pgmoon", engine.rules.sources[1]
  local SQL = "SELECT id, scores, tags, doc FROM event"
  readers = {}
  function readers.pgmoon()
    local pg = pgmoon.new {
      host = source.host, port = source.port, database = source.database, user = source.user,
      password = source.password,
    }
    assert(pg:connect())
    local rows = assert(pg:query(SQL))
    assert(pg:keepalive())
    return rows
  end
  function readers.moonshard()
    local session = engine:session { decode = true }
    local rows = assert(session:query(SQL))
    session:close()
    return rows
  end
]]

local database = postgres.shared()
local name = database:fresh_database()
database:query(name, FILL:format(ROWS))
local server = nginx.start {
  rules = ('dataSources: {ds: {url: "%s"}}\n'):format(database:url(name)),
  init = READERS:format(PGMOON),
  http = "lua_socket_buffer_size 64k;",
}

-- Gives the milliseconds that one read takes, on the clock and of the worker's CPU.
local function measure(case)
  return server:run(function(reader, reads, count)
    collectgarbage()
    _G.ngx.update_time()
    local started, cpu = _G.ngx.now(), os.clock()
    for _ = 1, reads do
      local rows = _G.readers[reader]()
      local last = rows[#rows]
      assert(#rows == count and last.doc.user.id == last.id and last.scores[4] == -last.id and last.tags[2] == "a b")
    end
    _G.ngx.update_time()
    return { time = (_G.ngx.now() - started) * 1000 / reads, cpu = (os.clock() - cpu) * 1000 / reads }
  end, case, READS, ROWS)
end

-- Round 0 opens the connections and warms the JIT compiler.
local rounds = {}
for round = 0, ROUNDS do rounds[round] = { pgmoon = measure "pgmoon", moonshard = measure "moonshard" } end
server:stop()

local function median(figure_of)
  local figures = {}
  for i, round in ipairs(rounds) do figures[i] = figure_of(round) end
  table.sort(figures)
  return figures[math.ceil(#figures / 2)]
end

print(("%d rows with decoded jsonb and arrays, in nginx"):format(ROWS))
for _, case in ipairs { "pgmoon", "moonshard" } do
  print(("  %-10s %7.1f ms   worker CPU %7.1f ms"):format(
    case, median(function(round) return round[case].time end), median(function(round) return round[case].cpu end)))
end
local speed = median(function(round) return round.pgmoon.time / round.moonshard.time end)
print(("  %.2fx pgmoon's speed  target 1x: %s"):format(speed, speed >= 1 and "met" or "MISSED"))
