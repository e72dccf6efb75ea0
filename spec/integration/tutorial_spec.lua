-- Follows docs/tutorial.md in one shell, as a user who is not root. Only the ports differ from the page.
local manual = require "spec.support.manual"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

-- Ends the servers of a run that fails before the tutorial's last step.
local ON_EXIT = [[
trap 'cd ~/moonshard-tutorial 2>/dev/null && { kill $(cat nginx.pid) || :; pg_ctl -D data -m immediate stop; }' EXIT
]]

-- PostgreSQL refuses to run as root.
local AS_USER = [[
cd "$0"
[ "$(id -u)" = 0 ] || exec "$@"
chown -R nobody .
exec setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups "$@"
]]

describe("the tutorial", function()
  it("runs as written, and prints what it shows", function()
    local home = process.make_folder()
    finally(function() process.remove_folder(home) end)
    -- A copy, since that user may not be able to read this checkout.
    local copied = process.run { "cp", "-a", "--parents", ".ci", "bindings", "lua", "build/moonshard", "build/lib",
      "build/lua", home }
    assert.equal(0, copied.status, copied.stderr)

    local blocks, script = manual.page("docs/tutorial.md").blocks, { ON_EXIT }
    for i, block in ipairs(blocks) do
      if block.language == "sh" then table.insert(script, ("exec > ~/%d.out\n%s"):format(i, block.text)) end
    end
    -- They are bound seconds from now, so take ports above the sandboxes' and below those that the kernel gives out.
    local port = 30000 + nginx.free_port() % 1000
    local text = table.concat(script):gsub("=5544", "=" .. port):gsub(":8080", ":" .. port + 1000)
    local outcome = process.run { "sh", "-ec", AS_USER, home,
      "env", "-i", "HOME=" .. home, "PATH=/usr/bin:/bin", "sh", "-ec", text }
    assert.equal(0, outcome.status, outcome.stderr)

    -- A block with no language is the output of the one before it.
    for i, block in ipairs(blocks) do
      if block.language == "" then
        assert.equal(block.text, process.read_file(("%s/%d.out"):format(home, i - 1)), block.place)
      end
    end
  end)
end)
