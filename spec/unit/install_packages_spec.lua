local process = require "spec.support.process"

-- Stand-ins for the system's tools. All but `absent` and `removed` are installed, and `absent` displaces `rival`.
local TOOLS = {
  ["dpkg-query"] = [[
    shift 3
    for name; do
      case $name in absent | nginx | pgbouncer) ;;
        removed) echo "config-files $name" ;; *) echo "installed $name" ;; esac
    done]],
  ["apt-get"] = [[
    case "$*" in
      *--simulate*absent*) echo "Remv rival [1.0]" ;;
      *--simulate*nginx*) echo "Inst nginx-common (1.22.1-9 Debian:12/stable [all])" ;;
      *--simulate*pgbouncer*) echo "Inst pgbouncer (1.18.0-1 Debian:12/stable [amd64])" ;;
      *--simulate*) ;;
      *pgbouncer*) if "$DPKG_ROOT/usr/sbin/policy-rc.d" pgbouncer.service start; then
        echo "pgbouncer started" >&2; fi ;;
      *nginx*) if "$DPKG_ROOT/usr/sbin/policy-rc.d" nginx start; then echo "nginx started" >&2; fi ;;
      *) echo "${SUDO:+sudo }apt-get $*" >&2 ;;
    esac]],
  ["apt-cache"] = 'case $2 in absent) echo "  Candidate: (none)" ;; *) echo "  Candidate: 1.0" ;; esac',
  ["invoke-rc.d"] = 'echo "invoke-rc.d $*"',
  ["update-rc.d"] = 'echo "update-rc.d $*"',
  id = 'echo "$USER_ID"',
  sudo = 'SUDO=1 exec "$@"',
}

describe("installing packages", function()
  local folder

  local function install(user_id, ...)
    local path = "PATH=" .. folder .. ":" .. os.getenv("PATH")
    local outcome = process.run {
      "env", path, "DPKG_ROOT=" .. folder, "USER_ID=" .. user_id, ".ci/install-packages", ...
    }
    assert.equal(0, outcome.status)
    return outcome.stderr
  end

  setup(function()
    folder = process.make_folder()
    process.run { "mkdir", "-p", folder .. "/usr/sbin" }
    for name, script in pairs(TOOLS) do
      process.run { "chmod", "+x", process.write_file(folder .. "/" .. name, "#!/bin/sh\n" .. script .. "\n") }
    end
  end)
  teardown(function() process.remove_folder(folder) end)

  it("leaves apt alone when nothing is missing", function()
    assert.equal("", install(0, "one", "two"))
  end)

  it("asks only for what is missing", function()
    assert.matches("\napt%-get install [^\n]*recommends removed\n$", install(0, "one", "removed", "two"))
  end)

  it("takes the second of two alternatives only where the distribution lacks the first", function()
    assert.equal("", install(0, "one|removed", "absent|two"))
    assert.matches("recommends removed\n$", install(0, "absent|removed"))
    assert.matches("recommends removed\n$", install(0, "removed|one"))
  end)

  it("goes through sudo for other users than root", function()
    assert.matches("^sudo apt%-get update.*\nsudo apt%-get install ", install(1000, "removed"))
  end)

  it("keeps a new nginx or PgBouncer from starting, now and at boot", function()
    for _, service in ipairs { "nginx", "pgbouncer" } do
      local said = install(0, service)
      assert.not_matches(service .. " started", said)
      assert.matches(("update-rc.d %s disable"):format(service), said, 1, true)
      assert.is_nil((io.open(folder .. "/usr/sbin/policy-rc.d")))
    end
  end)

  it("keeps the system's own service policy, and stops what that let start", function()
    local policy = process.write_file(folder .. "/usr/sbin/policy-rc.d", "#!/bin/sh\n")
    finally(function() os.remove(policy) end)
    process.run { "chmod", "+x", policy }
    assert.matches("nginx started\ninvoke-rc.d nginx stop\nupdate-rc.d nginx disable", install(0, "nginx"), 1, true)
    assert.equal("#!/bin/sh\n", process.read_file(policy))
  end)

  it("says beforehand what it replaces", function()
    assert.matches("replaces the conflicting packages: rival\napt%-get install ", install(0, "absent"))
  end)
end)
