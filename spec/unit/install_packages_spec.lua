local process = require "spec.support.process"

-- Stand-ins for the system's tools. All but `absent` and `removed` are installed, and `absent` displaces `rival`.
local TOOLS = {
  ["dpkg-query"] = [[
    shift 3
    for name; do
      case $name in absent) ;; removed) echo "config-files $name" ;; *) echo "installed $name" ;; esac
    done]],
  ["apt-get"] = [[
    case "$*" in
      *--simulate*absent*) echo "Remv rival [1.0]" ;;
      *--simulate*) ;;
      *) echo "${SUDO:+sudo }apt-get $*" >&2 ;;
    esac]],
  id = 'echo "$USER_ID"',
  sudo = 'SUDO=1 exec "$@"',
}

describe("installing packages", function()
  local folder

  local function install(user_id, ...)
    local path = "PATH=" .. folder .. ":" .. os.getenv("PATH")
    local outcome = process.run { "env", path, "USER_ID=" .. user_id, ".ci/install-packages", ... }
    assert.equal(0, outcome.status)
    return outcome.stderr
  end

  setup(function()
    folder = process.make_folder()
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

  it("goes through sudo for other users than root", function()
    assert.matches("\nsudo apt%-get update[^\n]*\nsudo apt%-get install ", install(1000, "removed"))
  end)

  it("says beforehand what it replaces", function()
    assert.matches("replaces the conflicting packages: rival\napt%-get install ", install(0, "absent"))
  end)
end)
