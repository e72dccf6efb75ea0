local fake_leases = require "spec.support.worker_ids"
local ffi = require "ffi"
local lfs = require "lfs"
local plugin = require "moonshard.plugins.keys.snowflake"
local process = require "spec.support.process"
local registry = require "moonshard.registry"
local snowflake = require "moonshard.ffi.snowflake"

local EPOCH = 1477958400000
local START = 1700000000000
local USER = process.run({ "id", "-u" }).stdout:match("%d+")

local function millisecond(id) return tonumber(bit.rshift(id, 22)) + EPOCH end
local function worker(id) return tonumber(bit.band(bit.rshift(id, 12), 1023)) end
local function sequence(id) return tonumber(bit.band(id, 4095)) end

local function assert_fails(pattern, next_id)
  local ok, caught = pcall(next_id)
  assert.is_false(ok)
  assert.matches(pattern, caught.message)
  assert.equal("58000", caught.sqlstate)
end

describe("snowflake ids", function()
  local folder, path, time, clock

  local function generator(options)
    options = options or {}
    return snowflake.new {
      prefix = options.prefix or folder .. "/state", worker = 0, epoch = options.epoch or EPOCH, spread = 256,
      tolerance = options.tolerance or 10, clock = clock,
      lease = options.lease or function() return { worker = 5, first = 1, last = 2 ^ 52 } end,
    }
  end

  before_each(function()
    folder = process.make_folder()
    path, time = folder .. "/state-" .. USER, START
    clock = { now = function() return math.floor(time) end, sleep = function(pause) time = time + pause end }
  end)
  after_each(function() process.remove_folder(folder) end)

  it("are int64s of time, worker and sequence", function()
    local next_id = generator()
    next_id()
    time = START + 1234
    local first, second = next_id(), next_id()
    assert.is_true(ffi.istype("int64_t", first))
    assert.same({ START + 1234, 5 }, { millisecond(first), worker(first) })
    assert.is_true(second == first + 1)
  end)

  it("use nearly all of a millisecond's 4,096 numbers, then wait for the next", function()
    local next_id, counts, previous = generator(), {}, 0
    for _ = 1, 5 * 4096 do
      local id = next_id()
      assert(id > previous and millisecond(id) == clock.now())
      previous, counts[millisecond(id)] = id, (counts[millisecond(id)] or 0) + 1
    end
    for at = START + 1, START + 4 do assert.is_true(counts[at] > 4096 - 8 and counts[at] <= 4096) end
  end)

  it("fill the 41 bits and fail outside them", function()
    time = EPOCH - 1
    assert_fails("before the epoch", generator())
    time = EPOCH + 2 ^ 41 - 1
    assert.equal(EPOCH + 2 ^ 41 - 1, millisecond(generator()()))
    time = EPOCH + 2 ^ 41
    assert_fails("69 years", generator())
  end)

  describe("when the clock", function()
    it("steps back a little, wait for it", function()
      local next_id = generator()
      local before = next_id()
      time = time - 9
      assert.is_true(next_id() > before)
      assert.equal(millisecond(before), clock.now())
    end)

    it("steps back far, fail until it has caught up, in a restarted process too", function()
      local next_id = generator()
      local before = next_id()
      time = time - 10
      assert_fails("10 ms behind", next_id)
      assert_fails("10 ms behind", generator())
      time = time + 10
      assert.is_true(next_id() > before)
    end)

    it("may not step back at all, still wait for the next millisecond", function()
      local next_id = generator { tolerance = 0 }
      for _ = 1, 5000 do next_id() end
      time = time - 1
      assert_fails("1 ms behind", next_id)
    end)

    it("was read just before another process moved far ahead, see no step back", function()
      local next_id, now = generator(), clock.now
      local before = next_id()
      clock.now = function()
        clock.now = now
        return now() - 500
      end
      assert.is_true(next_id() > before)
    end)

    it("stands still, fail and do not hang", function()
      clock.sleep = function() end
      local next_id = generator()
      assert_fails("does not advance", function() for _ = 1, 4097 do next_id() end end)
    end)
  end)

  describe("under a lease", function()
    it("stop at its end, however long the pause, and never go before its start", function()
      local leases = { { worker = 1, first = START, last = START + 10 } }
      local next_id = generator { lease = function() return table.remove(leases) or error("no lease", 0) end }
      next_id()
      time = START + 10
      assert.equal(1, worker(next_id()))
      time = START + 11
      assert.error(next_id, "no lease")
      leases[1] = { worker = 2, first = START + 15, last = START + 99 }
      local id = next_id()
      assert.same({ 2, START + 15 }, { worker(id), millisecond(id) })
    end)

    it("ask again after an example", function()
      local lease
      local next_id = generator { lease = function() return lease end }
      assert.equal(0, worker(next_id()))
      lease = { worker = 7, first = START, last = START }
      assert.equal(7, worker(next_id()))
    end)
  end)

  describe("at low traffic", function()
    local function remainders(modulus, count, draw)
      local counts = {}
      for i = 1, modulus do counts[i] = 0 end
      for _ = 1, count do
        local slot = sequence(draw()) % modulus + 1
        counts[slot] = counts[slot] + 1
      end
      return counts
    end

    -- The bounds are over eight standard deviations wide.
    local function assert_even(modulus, draw)
      for _, count in ipairs(remainders(modulus, modulus * 500, draw)) do assert.near(500, count, 200) end
    end

    it("leave each remainder of 8 once in eight, even with a restart for each", function()
      assert.same({ 10, 10, 10, 10, 10, 10, 10, 10 }, remainders(8, 80, function()
        time = time + 1000
        return generator()()
      end))
    end)

    for _, pattern in ipairs { { 1, 2, 64 }, { 2, 1, 8 }, { 8, 1, 8 }, { 16, 8, 8 }, { 2, 0, 8 }, { 8, 0, 8 } } do
      local stride, gap, modulus = unpack(pattern)
      it(("are even over %d for a table that gets 1 id in %d, %d ms apart"):format(modulus, stride, gap), function()
        local next_id = generator()
        assert_even(modulus, function()
          local id
          time = time + 8
          for _ = 1, stride do
            time = time + gap
            id = next_id()
          end
          return id
        end)
      end)
    end
  end)

  describe("keep a state file that", function()
    it("appears with the first id, closed to other users", function()
      local next_id = generator()
      assert.is_nil(lfs.attributes(path))
      next_id()
      assert.equal("rw-------", lfs.attributes(path, "permissions"))
      assert.equal("state-" .. USER .. "\n", process.run({ "ls", folder }).stdout)
    end)

    for how, lose in pairs {
      removed = function() os.remove(path) end,
      emptied = function() process.write_file(path, "") end,
      ["replaced by a copy"] = function()
        process.run { "cp", path, path .. ".copy" }
        assert(os.rename(path .. ".copy", path))
      end,
    } do
      it("is another holder once it is " .. how, function()
        local holders = {}
        local options = { lease = function(holder, now)
          holders[#holders + 1] = holder
          return { worker = #holders, first = now, last = now + 1000 }
        end }
        local next_id = generator(options)
        assert.equal(1, worker(next_id()))
        lose()
        time = time + 1
        assert.equal(2, worker(next_id()))
        generator(options)()
        assert.not_equal(holders[1], holders[2])
        assert.equal(holders[2], holders[3])
      end)
    end

    it("is refused if another user can write to it", function()
      local next_id = generator()
      next_id()
      process.run { "chmod", "666", path }
      time = time + 1
      assert_fails("that only this user can write", next_id)
    end)

    it("is never somebody else's", function()
      for _, content in ipairs { "", "a file of some other program, long enough to map" } do
        local other = process.write_file(folder .. "/other", content)
        for _, symbolic in ipairs { true, false } do
          assert(lfs.link(other, path, symbolic))
          assert_fails("is not a snowflake state file", generator())
          os.remove(path)
        end
        assert.equal(content, process.read_file(other))
      end
      process.run { "mkfifo", path }
      assert_fails("is not a snowflake state file", generator())
    end)

    it("is named when it cannot be made", function()
      assert_fails("/none/state%-%d+: No such file or directory", generator { prefix = folder .. "/none/state" })
    end)
  end)

  describe("from the plugin", function()
    it("follow its props and the system's clock", function()
      local props = { ["state-directory"] = folder, ["worker-id"] = 1023, epoch = EPOCH - 28800000 }
      local before = os.time()
      local id = fake_leases.with(registry.instantiate(plugin, props).next)
      local second = math.floor((millisecond(id) - 28800000) / 1000)
      assert.is_true(second >= before and second <= os.time() + 1)
      assert.equal(1023, worker(id))
      assert.equal("moonshard-snowflake-user-" .. USER .. "\n", process.run({ "ls", folder }).stdout)
    end)

    it("are refused outside an engine, where nothing can lease a worker id", function()
      local _, failure = pcall(registry.instantiate(plugin, { ["state-directory"] = folder }).next)
      assert.matches("engine:next_key", failure.message)
    end)

    it("need an absolute state directory", function()
      assert.error_matches(function() plugin.new { ["state-directory"] = "state" } end, "absolute path")
    end)

    -- Forks just after an id, as nginx's master may.
    local FORKING = [[
      local ffi = require "ffi"
      ffi.cdef "int fork(void); int wait(int *status);"
      local function start()
        local plugin = require "moonshard.plugins.keys.snowflake"
        local next_id = require("moonshard.registry").instantiate(plugin, { ["state-directory"] = arg[1] }).next
        dofile("spec/support/worker_ids.lua").with(next_id)
        return next_id
      end
      local inherited = start()
      local ids = { ("%d"):format(inherited()) }
      local is_child = ffi.C.fork() == 0
      if is_child then ids = {} end
      local own = start()
      for _ = 1, 10000 do
        ids[#ids + 1] = ("%d"):format(inherited())
        ids[#ids + 1] = ("%d"):format(own())
      end
      if not is_child then ffi.C.wait(nil) end
      print(table.concat(ids, "\n"))
    ]]

    it("never repeat among processes and forks", function()
      local running, seen, distinct = {}, {}, 0
      for i = 1, 4 do running[i] = process.start({ "build/moonshard", "lua", "-", folder }, FORKING) end
      for _, finish in ipairs(running) do
        local outcome = finish()
        assert.equal("", outcome.stderr)
        for id in outcome.stdout:gmatch("%d+") do
          if not seen[id] then seen[id], distinct = true, distinct + 1 end
        end
      end
      assert.equal(4 * 40001, distinct)
    end)
  end)
end)
