local int32 = require "moonshard.server.int32"
local row_store = require "moonshard.session.row_store"

local function row(number)
  local value = ("secret %d "):format(number):rep(100)
  return "D" .. int32.encode(#value + 10) .. "\0\1" .. int32.encode(#value) .. value
end

describe("a cursor's store of rows", function()
  it("writes no readable row to its file, and reads each one back", function()
    local store, rows = row_store.new(1), {}
    for i = 1, 5000 do rows[i] = row(i) end
    store:add { bytes = table.concat(rows), count = #rows }
    store.file:seek "set"
    local written = store.file:read "*a"
    assert.is_true(#written > 1e6)
    assert.is_nil(written:find("secret", 1, true))
    for _, number in ipairs { 5000, 4999, 1, 4500, 5000 } do
      assert.equal(rows[number], store:read(number, number).bytes)
    end
    store:close()
  end)
end)
