-- A user's decorator can store a column under another name, as the built-in `encrypt` does.
local manual = require "spec.support.manual"
local moonshard = require "moonshard"
local process = require "spec.support.process"

local RULES = [[
dataSources: {ds_0: {url: "postgresql://u@127.0.0.1/a"}}
schema: schema.sql
plugins: [p.lua]
]]

describe("a decorator's logical columns", function()
  local folder

  setup(function()
    folder = process.make_folder()
    process.write_file(folder .. "/schema.sql", "CREATE TABLE book (id int PRIMARY KEY, title_en text);")
  end)
  teardown(function() process.remove_folder(folder) end)

  local function plan(source, sql)
    process.write_file(folder .. "/p.lua", source)
    local engine = assert(moonshard.load(process.write_file(folder .. "/rules.yaml", RULES)))
    local planned, message, sqlstate = engine:plan(sql)
    engine:close()
    return planned and planned.units[1].sql, message, sqlstate
  end

  it("work as the manual shows", function()
    local source = manual.page("docs/plugin-columns.md").blocks[1].text
    assert.same({ "SELECT id FROM book WHERE book.title_en = 'a'" },
      { plan(source, "SELECT id FROM book WHERE title = 'a'") })
  end)

  it("fail the statement with the plugin's name if they are malformed", function()
    for _, body in ipairs { "return 1", "return { { name = 'a' } }", "return { { name = 'a', stored = { 'b' } } }",
      "error 'boom'" } do
      local _, message, sqlstate = plan(([[return { kind = "decorator", name = "d", decorate = function() end,
        logical_columns = function() %s end }]]):format(body), "SELECT id FROM book")
      assert.equal("38000", sqlstate, body)
      assert.matches('decorator "d" failed: .*p%.lua:2', message)
    end
  end)
end)
