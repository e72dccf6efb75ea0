-- Runs rules/lapis with the real Lapis, which Debian does not package: `make test-lapis`.
local cjson = require "cjson"
local lfs = require "lfs"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

assert(package.searchpath("lapis.db.postgres", package.path),
  "Lapis is not on LUA_PATH: install it with `luarocks --lua-version 5.1 install lapis`")

local function absolute(search_path)
  return (search_path:gsub("[^;]+", function(entry)
    return entry:find "^/" and entry or lfs.currentdir() .. "/" .. entry
  end))
end

describe("the Lapis example", function()
  local server, databases, folder

  local function lua(code)
    local outcome = process.run { "env", "-C", folder, "LUA_PATH=./?.lua;" .. absolute(package.path),
      "LUA_CPATH=" .. absolute(package.cpath), "luajit", "-e", code }
    assert.equal(0, outcome.status, outcome.stdout .. outcome.stderr)
    return (outcome.stderr:gsub("\27%[%d+m", ""))
  end

  local function migrate(option)
    return lua(("require('lapis.cmd.actions').execute { 'migrate', %s }"):format(option))
  end

  local function count(source, from)
    return tonumber(server:query(databases[source + 1], "SELECT count(*) FROM " .. from).rows[1][1])
  end

  local function serve(environment, code_cache)
    local web = nginx.start {
      main = "working_directory " .. folder .. ";", path = folder .. "/?.lua;" .. absolute(package.path),
      init = ("package.loaded.lapis_environment = %q"):format(environment),
      server = ('location / { lua_code_cache %s; content_by_lua_block { require("lapis").serve("app") } }')
        :format(code_cache),
    }
    return function(method, path)
      local text = web:send(path, method == "POST" and "" or nil):response()
      local is_json, body = pcall(cjson.decode, text)
      assert(is_json, tostring(text) .. web:log())
      return body
    end, web
  end

  setup(function()
    server, folder = postgres.shared(), process.make_folder()
    databases = { server:fresh_database(), server:fresh_database() }
    process.run { "cp", "-r", "rules/lapis/.", folder }
    process.run { "chmod", "755", folder }
    process.write_file(folder .. "/rules.yaml", (process.read_file("rules/lapis/rules.yaml")
      :gsub("postgresql://%S+/ds_(%d)", function(source) return server:url(databases[source + 1]) end)))
  end)
  teardown(function() process.remove_folder(folder) end)

  it("is made by lapis migrate, once, and not by a dry run", function()
    assert.matches("Ran 2 migrations", migrate "'--dry-run'")
    assert.equal(0, count(1, "pg_tables WHERE tablename = 'posts'"))
    assert.matches("Ran 2 migrations", migrate "'--transaction=individual', '--statement-timeout=60s'")
    assert.matches("Ran 0 migrations", migrate "")
    assert.equal(1, count(1, "information_schema.columns WHERE table_name = 'posts' AND column_name = 'tags'"))
  end)

  it("serves models, relations and pages, and leaks no transaction", function()
    local call, web = serve("production", "on")
    finally(function() web:stop() end)
    for id = 1, 2 do assert.equal(id, call("POST", "/users?name=user" .. id).id) end
    local last
    for i = 1, 12 do last = call("POST", ("/users/%d/posts?title=t%d&tags=a,b%%27c"):format(i % 2 + 1, i)) end
    assert.same({ 6, 6 }, { count(0, "posts"), count(1, "posts") })
    assert.equal(1, count(1, "posts WHERE id = " .. last.id))

    assert.same({ error = "a post needs a title" }, call("POST", "/users/1/posts"))
    local user = call("GET", "/users/1")
    assert.same({ 6, 6, { "a", "b'c" } }, { user.post_count, #user.posts, user.posts[1].tags })
    assert.is_nil(user.posts[1].summary)
    assert.equal(0, count(1, "pg_stat_activity WHERE state = 'idle in transaction'"))

    local page = call("GET", "/posts?page=2")
    assert.same({ 12, 2, "t2", "user1", "t1", "user2" }, { page.total, #page.posts,
      page.posts[1].title, page.posts[1].user.name, page.posts[2].title, page.posts[2].user.name })
  end)

  it("leaves no connection behind when the code cache is off", function()
    local call, web = serve("development", "off")
    finally(function() web:stop() end)
    for _ = 1, 3 do assert.is_string(call("POST", "/users/1/posts?title=again").id) end
    nginx.eventually("the connections closed", function()
      return count(0, "pg_stat_activity WHERE backend_type = 'client backend'") == 1
    end)
  end)

  it("keeps every digit on the command line, and sees the logical schema", function()
    lua [[
      local db, schema, Posts = require "lapis.db", require "lapis.db.schema", require("models").Posts
      Posts:create { id = 123456789012345, user_id = 2, title = "long", summary = db.NULL }
      local post = assert(Posts:find(2, "123456789012345"))
      assert(post.id == "123456789012345" and post.summary == nil)
      assert(post:update { tags = db.array { "x", db.NULL } } and post:refresh().tags[1] == "x")
      assert(post:update { tags = post.tags } and Posts:count("tags[2] IS NULL AND id = ?", post.id) == 1)
      assert(#Posts:select("WHERE id = ANY(?)", db.array { post.id }) == 1)
      assert(#Posts:find_all({ 123456789012345 }, "id") == 1 and post:get_user().name == "user2")
      assert(db.select("?::float8 AS x", 0.1 + 0.2)[1].x == 0.1 + 0.2)
      assert(post:delete() and schema.entity_exists "posts" and #Posts:columns() == 7)
    ]]
  end)
end)
