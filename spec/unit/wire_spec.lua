local buffer = require "string.buffer"
local null = require "moonshard.util.null"
local rows = require "moonshard.ffi.rows"
local scram = require "moonshard.ffi.scram"
local wire = require "moonshard.ffi.wire"

describe("the wire codec", function()
  local ROWS = rows.encode({ "a", null }, 2) .. rows.encode({ "", ("b"):rep(300) }, 2)
  local STREAM = "2\0\0\0\4" .. ROWS .. "C\0\0\0\13SELECT 2\0Z\0\0\0\5I"

  it("frames the same messages wherever the stream is cut", function()
    for cut = 0, #STREAM do
      local input, bodies, count = buffer.new(), {}, 0
      for _, piece in ipairs { STREAM:sub(1, cut), STREAM:sub(cut + 1) } do
        input:put(piece)
        for type, body, taken in function() return wire.take(input, 2) end do
          bodies[type], count = (bodies[type] or "") .. body, count + taken
        end
      end
      assert.same({ ["2"] = "", D = ROWS, C = "SELECT 2\0", Z = "I" }, bodies)
      assert.equal(2, count)
    end
  end)

  it("skips replies only if all are whole and none has failed", function()
    local reply = STREAM:sub(1, -7)
    local two = reply .. reply
    for cut = 0, #two - 1 do
      local input = buffer.new():put(two:sub(1, cut))
      assert.same({ false, cut }, { wire.skip_replies(input, 2), #input })
    end
    for _, type in ipairs { "E", "N", "S" } do
      assert.is_false(wire.skip_replies(buffer.new():put(reply, type, "\0\0\0\5\0", reply), 2))
    end
    local input = buffer.new():put(two, STREAM)
    assert.is_true(wire.skip_replies(input, 2))
    assert.equal(STREAM, input:get())
  end)

  it("passes on only rows that decode, whatever is damaged", function()
    math.randomseed(20)
    local rejected = 0
    for _ = 1, 3000 do
      local at = math.random(40)
      local input = buffer.new():put(STREAM:sub(1, at - 1), string.char(math.random(0, 255)), STREAM:sub(at + 1))
      repeat
        local type, body, count = wire.take(input, 2)
        local offset = 0
        for _ = 1, count do offset = rows.locate(body, offset, 2) end
        if type == "D" then assert.equal(#body, offset) end
        if type == false then rejected = rejected + 1 end
      until not type
    end
    assert.is_true(rejected > 1000)
  end)

  it("rejects every truncated description", function()
    local body = "\0\1id\0" .. "\0\0\0\0\0\0" .. "\0\0\0\23" .. "\0\4" .. "\255\255\255\255" .. "\0\0"
    assert.same({ { name = "id", type = 23, typmod = -1 } }, wire.columns(body))
    for size = 0, #body - 1 do assert.is_nil(wire.columns(body:sub(1, size))) end
    assert.is_nil(wire.param_types("\0\1\0\0\0"))
  end)

  it("reads the count of a command tag", function()
    assert.equal(5000000000, wire.tag_count("INSERT 0 5000000000"))
    assert.equal(0, wire.tag_count("UPDATE 0"))
    assert.is_nil(wire.tag_count("CREATE TABLE"))
  end)
end)

describe("SCRAM", function()
  it("matches the example of RFC 7677", function()
    local nonce, salt = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0", "W22ZaJ0SNY7soEsUEjb6gQ=="
    local transcript = ("n=user,r=%s,r=%s,s=%s,i=4096,c=biws,r=%s"):format(nonce:sub(1, 20), nonce, salt, nonce)
    local proof, keys = scram.prove("pencil", salt, 4096, transcript)
    assert.equal("dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=", proof)
    assert.is_true(scram.verify(keys, "6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="))
    assert.is_false(scram.verify(keys, ""))
  end)
end)
