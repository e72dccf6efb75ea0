-- Follows the guides in docs/guides/ in order: writes the files that they show, and runs their commands.
local lfs = require "lfs"
local manual = require "spec.support.manual"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

describe("the guides", function()
  it("take one database to two shards, to three, and through a backup", function()
    local server, folder, databases = postgres.shared(), process.make_folder(), {}
    finally(function() process.remove_folder(folder) end)

    local function with_real_urls(text)
      return (text:gsub("postgresql://(%w+/%w+)", function(name)
        databases[name] = databases[name] or server:fresh_database()
        return server:url(databases[name])
      end))
    end

    local function follow(name)
      for _, block in ipairs(manual.page("docs/guides/" .. name).blocks) do
        local text = with_real_urls(block.text)
        if block.language == "yaml" then
          process.write_file(folder .. "/" .. text:match "^# (%S+)", text)
        else
          local outcome = process.run { "sh", "-ec", 'cd "$0"; PATH="$1/build:$2:$PATH"\n' .. text, folder,
            lfs.currentdir(), server.bin }
          assert.equal(0, outcome.status, block.place .. "\n" .. outcome.stdout .. outcome.stderr)
        end
      end
    end

    local function counts(...)
      local list = {}
      for i, name in ipairs { ... } do
        list[i] = tonumber(server:query(databases[name], "SELECT count(*) FROM orders").rows[1][1])
      end
      return list
    end

    with_real_urls "postgresql://db0/shop"
    server:query(databases["db0/shop"], "CREATE TABLE orders (id serial PRIMARY KEY, customer_id int NOT NULL)")
    server:query(databases["db0/shop"], "INSERT INTO orders (customer_id) SELECT generate_series(1, 60)")
    follow "first-shards.md"
    assert.same({ 30, 30 }, counts("db0/shop", "db1/shop"))
    follow "adding-a-shard.md"
    assert.same({ 20, 20, 20 }, counts("db0/shop", "db1/shop", "db2/shop"))
    follow "backup-and-restore.md"
    assert.same({ 30, 30, 60 }, counts("db0/restored", "db1/restored", "db0/plain"))
  end)
end)
