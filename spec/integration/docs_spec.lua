-- Runs the examples of the README and docs/ where they stand, on the rules and tables of rules/orders.
local cjson = require "cjson"
local errors = require "moonshard.util.errors"
local lfs = require "lfs"
local manual = require "spec.support.manual"
local moonshard = require "moonshard"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"
local sandbox = require "moonshard.sandbox.shards"

local ROOT, RULES = lfs.currentdir(), "rules/orders/rules.yaml"

local SOURCES = "dataSources: {ds_0: {url: 'postgresql://db0/shop'}, ds_1: {url: 'postgresql://db1/shop'}}\n"
local TABLE_FOR_ALGORITHM = [[
- !SHARDING
  tables:
    t_order:
      actualDataNodes: ds_0.t_order_${0..3}, ds_0.t_${['eu', 'us', 'rest']}
      tableStrategy: {standard: {shardingColumn: order_id, shardingAlgorithmName: shown}}
  shardingAlgorithms:
    shown:
]]

-- A page may show one algorithm, one rule, or some of the top-level keys.
local function whole_rules(text)
  if text:find "^type:" then text = TABLE_FOR_ALGORITHM .. text:gsub("[^\n]+", "      %0") end
  if text:find "^%- !" then text = "rules:\n" .. text end
  return text:find "^dataSources:" and text or SOURCES .. text
end

describe("the manual", function()
  local folder, shards

  local function write(name, text)
    return process.write_file(folder .. "/" .. name, text)
  end

  local function succeeds(words)
    local outcome = process.run(words)
    assert.equal(0, outcome.status, outcome.stdout .. outcome.stderr)
  end

  setup(function()
    folder, shards = process.make_folder(), sandbox.start(RULES)
    assert(shards.engine:query "INSERT INTO t_order VALUES (1, 7, 'paid')")
    succeeds { "cp", "rules/orders/schema.sql", "rules/tenants/tenant.lua", folder }
    assert(lfs.link(ROOT .. "/rules", folder .. "/rules", true))
    assert(lfs.mkdir(folder .. "/acme"))
    write("acme/audit.lua", 'return { kind = "decorator", name = "audit", decorate = function() end }')
  end)

  teardown(function()
    shards:stop()
    process.remove_folder(folder)
  end)

  -- By language. Each gets a block's text, and the files of the plugins that its page has shown so far.
  local run = {}

  function run.console(text)
    local command, expected = text:match "^%$ ([^\n]+)\n(.*)$"
    local outcome = process.run { "sh", "-c", 'PATH="$PWD/build:$PATH"; exec 2>&1; ' .. command }
    assert.same({ 0, expected }, { outcome.status, outcome.stdout })
  end

  -- These build, load or fuzz for minutes, so only what they name is looked for.
  function run.sh(text)
    for target in text:gmatch "make ([%l-]+)" do succeeds { "make", "--dry-run", "--old-file=all", target } end
    for path in text:gmatch "spec/[%w_/.]+" do assert(lfs.attributes(path)) end
  end

  function run.sql(text)
    local _, message, sqlstate = shards.engine:plan(text)
    assert.not_equal(errors.sqlstate.syntax, sqlstate, message)
  end

  function run.yaml(text)
    if text:find "%f[%w]tests:\n" then return succeeds { "build/moonshard", "test", RULES, write("t.yaml", text) } end
    local words = { "env", "LUA_PATH=" .. folder .. "/?.lua;;" }
    for name in text:gmatch "%$%${([%u_]+)}" do table.insert(words, ("%s=%064d"):format(name, #words)) end
    local script = write("load.lua", 'assert(require("moonshard").load(...))')
    for _, word in ipairs { "build/moonshard", "lua", script, write("shown.yaml", whole_rules(text)) } do
      table.insert(words, word)
    end
    succeeds(words)
  end

  local function write_rules(plugins)
    return write("rules.yaml", ("plugins: [%s]\n%s"):format(table.concat(plugins, ", "), process.read_file(RULES)))
  end

  local function try_plugin(text, name, plugins)
    write(name .. ".lua", text)
    table.insert(plugins, name .. ".lua")
    local session = assert(moonshard.load(write_rules(plugins))):session()
    session.vars.tenant = 7
    assert(session:plan "SELECT * FROM t_order")
  end

  -- A line that starts with `-->` is what the snippet prints. No call may fail, even if the snippet does not look.
  local function try_snippet(text, plugins)
    local engine, printed, expected = assert(moonshard.load(write_rules(plugins))), {}, {}
    local globals = { engine = engine, session = engine:session() }
    function globals.print(...) table.insert(printed, table.concat({ ... }, "  ")) end
    local snippet = setfenv(assert(loadstring(text)), setmetatable(globals, { __index = _G }))
    local failures = spy.on(errors, "report")
    assert(lfs.chdir(folder))
    local ok, failure = pcall(snippet)
    assert(lfs.chdir(ROOT))
    failures:revert()
    globals.session:close()
    engine:close()
    assert(ok, tostring(failure))
    assert.spy(failures).was_not_called()
    for line in text:gmatch "%-%-> ([^\n]*)" do table.insert(expected, line) end
    if expected[1] then assert.same(expected, printed) end
  end

  function run.lua(text, plugins)
    if text:find "return { tests =" then return succeeds { "build/moonshard", "test", RULES, write("t.lua", text) } end
    local name = text:match 'kind = "[%l_]+", name = "([%l_]+)"'
    if name then return try_plugin(text, name, plugins) end
    try_snippet(text, plugins)
  end

  -- The block's parts go into the specs' own configuration, which has this checkout's paths and a free port.
  function run.nginx(text)
    local location, directives = text:match "location [^{]*%b{}", {}
    for directive in text:gsub("location [^{]*%b{}", ""):gmatch "%f[%w_]lua_[%w_]+ [^;]+;" do
      if not directive:find "^lua_package" then table.insert(directives, directive) end
    end
    local rules = write("served.yaml", (process.read_file(RULES):gsub("postgresql://%S+/ds_(%d)", function(number)
      return shards.server:url(shards.engine.rules.sources[number + 1].database)
    end)))
    local init = (text:match "init_by_lua_block (%b{})" or "{}"):sub(2, -2):gsub("/etc/shop/rules.yaml", rules)
    local server = nginx.start { init = init, http = table.concat(directives, "\n"), server = location }
    finally(function() server:stop() end)
    if not location then return end
    local body, status = server:get "/orders?user=7"
    assert.same({ 200, 7 }, { status, cjson.decode(body)[1].user_id })
  end

  for _, page in ipairs(manual.pages()) do
    local plugins = {}
    for _, block in ipairs(page.blocks) do
      if block.language ~= "" then
        it(("has working %s at %s"):format(block.language, block.place), function()
          assert(run[block.language], "nothing runs this language")(block.text, plugins)
        end)
      end
    end

    it("has no dead link in " .. page.path, function()
      for _, target in ipairs(page.links) do
        local file, anchor = target:match "^([^#]*)#?(.*)$"
        local path = file == "" and page.path or page.path:match "^(.-)[^/]*$" .. file
        if not file:find "^https?:" then
          assert(lfs.attributes(path))
          assert(anchor == "" or manual.page(path).anchors[anchor], "no heading for " .. target)
        end
      end
    end)
  end

  it("lists every page in the README's table", function()
    local readme = process.read_file "README.md"
    for _, page in ipairs(manual.pages()) do
      assert(page.path == "README.md" or readme:find("](" .. page.path .. ") |", 1, true), page.path)
    end
  end)
end)
