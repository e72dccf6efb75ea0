-- The standalone host's sockets wait through one epoll, in whichever cqueues loop the program runs.
local cqueues = require "cqueues"
local cqueues_socket = require "cqueues.socket"
local ffi = require "ffi"
local now = require "moonshard.ffi.now"
local process = require "moonshard.standalone.process"
local socket = require "moonshard.standalone.socket"

-- A lost wake-up shows as a wait of this length.
local PATIENCE = 5

describe("sockets that wait together", function()
  local own, peers

  before_each(function()
    local listener = assert(cqueues_socket.listen { host = "127.0.0.1", port = 0 }:listen())
    own, peers = {}, {}
    for i = 1, 3 do
      own[i] = assert(socket.connect("127.0.0.1", select(3, listener:localname()), now() + PATIENCE))
      peers[i] = assert(listener:accept())
      peers[i]:setmode("bn", "bn")
    end
    listener:close()
  end)

  after_each(function()
    for i = 1, #own do
      own[i]:close()
      peers[i]:close()
    end
  end)

  local function receive_all(loop)
    local outcomes = {}
    for i, each in ipairs(own) do
      loop:wrap(function()
        local bytes, failure = each:receive(now() + PATIENCE)
        outcomes[i] = bytes or failure
      end)
    end
    return outcomes
  end

  local function soon(loop, fn)
    loop:wrap(function()
      cqueues.sleep(0.01)
      fn()
    end)
  end

  local function answer_all()
    for _, peer in ipairs(peers) do assert(peer:write "x") end
  end

  local function finish(loop)
    assert(loop:loop(PATIENCE / 2))
    assert.is_true(loop:empty())
  end

  local function converse()
    local loop = cqueues.new()
    local outcomes = receive_all(loop)
    soon(loop, answer_all)
    finish(loop)
    assert.same({ "x", "x", "x" }, outcomes)
  end

  it("are served by one loop after another, and by a loop inside a loop", function()
    converse()
    converse()
    local outer = cqueues.new()
    outer:wrap(converse)
    finish(outer)
  end)

  it("stop waiting when another coroutine wakes or closes them", function()
    local loop = cqueues.new()
    local outcomes = receive_all(loop)
    soon(loop, function()
      own[1]:wake()
      own[2]:wake()
      own[3]:close()
    end)
    finish(loop)
    assert.same({ "closed", "closed", "Bad file descriptor" }, outcomes)
  end)

  it("go on sending when the peer takes more", function()
    local loop, bytes, sent = cqueues.new(), ("x"):rep(2 ^ 23), 0
    for i, each in ipairs(own) do
      loop:wrap(function() sent = each:send(bytes, now() + PATIENCE) and sent + 1 end)
      soon(loop, function() assert(#peers[i]:read(#bytes) == #bytes) end)
    end
    finish(loop)
    assert.same(3, sent)
  end)

  it("let the loop end after a wait in a place that cannot yield", function()
    local loop, failure = cqueues.new(), nil
    loop:wrap(function() failure = select(2, pcall(string.gsub, "a", "a", function() own[1]:receive() end)) end)
    finish(loop)
    assert.matches("yield", failure)
    receive_all(loop)
    soon(loop, answer_all)
    finish(loop)
  end)

  it("still work in a child process, as when a program makes itself a daemon", function()
    converse()
    local child = assert(process.fork(function() return pcall(converse) and 0 or 1 end))
    local status = ffi.new "int[1]"
    ffi.C.moonshard_waitpid(child, status, 0)
    assert.same(0, status[0])
  end)
end)
