local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local version = require "moonshard.version"

local SCRIPT = [[
  local engine = assert(require("moonshard").load("rules.yaml"))
  print(assert(engine:query("SELECT $1::int + 1 AS n", 41))[1].n, package.searchpath("moonshard", package.path))
]]

describe("installing", function()
  local folder, prefix

  -- Nothing is inherited that could lead back to this checkout.
  local function run(directory, ...)
    local outcome = process.run { "env", "-i", "-C", directory, "PATH=" .. os.getenv("PATH"), ... }
    assert.equal(0, outcome.status, outcome.stderr)
    return outcome.stdout
  end

  setup(function()
    folder = process.make_folder()
    prefix = folder .. "/the prefix"
    local source, server = folder .. "/moonshard-" .. version, postgres.shared()
    run(".", "make", "dist", "ARCHIVE=" .. folder .. "/source.tar.gz")
    run(folder, "tar", "xf", "source.tar.gz")
    run(source, "make", "-j2", "install", "CFLAGS=-O0", "PREFIX=" .. prefix)
    process.remove_folder(source)
    process.write_file(folder .. "/script.lua", SCRIPT)
    process.write_file(folder .. "/rules.yaml", ("dataSources: {ds: {url: '%s'}}"):format(server:url("postgres")))
  end)
  teardown(function() process.remove_folder(folder) end)

  it("gives an interpreter that runs with the source gone", function()
    assert.equal(("42\t%s/share/lua/5.1/moonshard.lua\n"):format(prefix),
      run(folder, prefix .. "/bin/moonshard", "lua", "script.lua"))
  end)

  it("gives a library that needs only the two search paths", function()
    assert.matches("^42\t", run(folder, "LUA_PATH=" .. prefix .. "/share/lua/5.1/?.lua;;",
      "LUA_CPATH=" .. prefix .. "/lib/lua/5.1/?.so;;", "luajit", "script.lua"))
  end)

  it("gives nginx an engine through those two paths", function()
    local server = nginx.start {
      rules = process.read_file(folder .. "/rules.yaml"),
      path = prefix .. "/share/lua/5.1/?.lua;;", cpath = prefix .. "/lib/lua/5.1/?.so;;",
    }
    finally(function() server:stop() end)
    assert.equal(42, server:run(function() return assert(_G.engine:query("SELECT $1::int + 1 AS n", 41))[1].n end))
  end)

  it("stages plain files under DESTDIR, and uninstalls those and no others", function()
    local stage = folder .. "/stage"
    run(".", "make", "install", "DESTDIR=" .. stage, "PREFIX=/opt/m", "OPENRESTY=/opt/o")
    local site = stage .. "/opt/o/site/lualib"
    assert.matches("^42\t", run(folder, "LUA_PATH=" .. site .. "/?.lua;;", "LUA_CPATH=" .. site .. "/?.so;;",
      "luajit", "script.lua"))
    assert.equal("", run(stage, "find", ".", "-type", "l"))
    assert.matches("^42\t", run(folder, stage .. "/opt/m/bin/moonshard", "lua", "script.lua"))
    process.write_file(stage .. "/opt/m/share/lua/5.1/other.lua", "")
    run(".", "make", "uninstall", "DESTDIR=" .. stage, "PREFIX=/opt/m", "OPENRESTY=/opt/o")
    assert.equal("./opt/m/share/lua/5.1/other.lua\n", run(stage, "find", ".", "-type", "f"))
  end)

  it("writes a rockspec for this version whose source is the archive or a git URL", function()
    local function source_url(...)
      local rock = {}
      run(".", "make", "rockspec", ...)
      setfenv(assert(loadfile(("build/moonshard-%s-1.rockspec"):format(version))), rock)()
      assert.same({ version .. "-1", "make" }, { rock.version, rock.build.type })
      return rock.source.url
    end
    finally(function() os.remove(("build/moonshard-%s-1.rockspec"):format(version)) end)
    assert.equal("file://" .. folder .. "/rock.tar.gz", source_url("ARCHIVE=" .. folder .. "/rock.tar.gz"))
    assert.equal("git+file://" .. prefix, source_url("GIT_URL=" .. prefix))
    assert.equal("git+https://example.org/m.git", source_url("GIT_URL=https://example.org/m.git"))
  end)
end)
