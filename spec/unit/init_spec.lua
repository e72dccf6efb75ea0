local config = require "moonshard.config"
local process = require "spec.support.process"
local wording = require "moonshard.admin.wording"

local BLOG = [[
  CREATE TABLE users (id bigserial PRIMARY KEY, email text UNIQUE, pinned_id bigint);
  CREATE TABLE regions (id int PRIMARY KEY);
  CREATE TABLE tags (id serial PRIMARY KEY, region_id int REFERENCES regions);
  CREATE TABLE posts (id bigserial PRIMARY KEY, writer bigint NOT NULL REFERENCES users);
  ALTER TABLE posts RENAME writer TO author_id;
  CREATE TABLE comments (id bigserial PRIMARY KEY, post_id bigint NOT NULL REFERENCES posts, user_id bigint NOT NULL);
  CREATE TABLE post_tags (tag_id int NOT NULL REFERENCES tags, post_id bigint NOT NULL REFERENCES posts);
  CREATE TABLE audit (user_id bigint REFERENCES users, editor bigint);
  ALTER TABLE audit DROP COLUMN user_id;
  ALTER TABLE comments ADD FOREIGN KEY (user_id) REFERENCES users;
  ALTER TABLE users ADD FOREIGN KEY (pinned_id) REFERENCES posts;
]]

local DUMP = [[
\restrict abc
SELECT pg_catalog.set_config('search_path', '', false);
CREATE TABLE public."Tenant" (id uuid NOT NULL);
CREATE TABLE public.product (id bigint NOT NULL, "tenantId" uuid NOT NULL);
CREATE TABLE public."no" (id bigint NOT NULL, "tenantId" uuid NOT NULL, product_id bigint NOT NULL);
CREATE TABLE billing."line: #1" ("No's" bigint NOT NULL);
CREATE TABLE archive.product (id bigint);
CREATE TABLE public."x
- !SHADOW $${HOME}, y" ("tenantId" uuid);
CREATE TABLE public.event ("tenantId" uuid, day date) PARTITION BY RANGE (day);
CREATE TABLE public.event_1 ("tenantId" uuid, day date);
ALTER TABLE ONLY public.event ATTACH PARTITION public.event_1 DEFAULT;
ALTER TABLE ONLY public."Tenant" ADD CONSTRAINT a PRIMARY KEY (id);
ALTER TABLE ONLY public.product ADD CONSTRAINT b PRIMARY KEY (id);
ALTER TABLE ONLY public."no" ADD CONSTRAINT c PRIMARY KEY (id);
ALTER TABLE ONLY public.product ADD CONSTRAINT d FOREIGN KEY ("tenantId") REFERENCES public."Tenant"(id);
ALTER TABLE ONLY public."no" ADD CONSTRAINT e FOREIGN KEY (product_id) REFERENCES public.product(id);
ALTER TABLE ONLY billing."line: #1" ADD CONSTRAINT f FOREIGN KEY ("No's") REFERENCES public."no"(id);
\unrestrict abc
]]

describe("moonshard init", function()
  local folder
  before_each(function() folder = process.make_folder() end)
  after_each(function() process.remove_folder(folder) end)

  local function init(schema, ...)
    return process.run { "build/moonshard", "init", process.write_file(folder .. "/schema.sql", schema), ... }
  end

  local function drafted(schema, ...)
    local outcome, kinds = init(schema, ...), {}
    assert.equal(0, outcome.status, outcome.stderr)
    local rules = config.parse(outcome.stdout)
    for _, logical in ipairs(rules.tables) do
      local by = logical.parent_link and logical.parent_link.parent.name
        or logical.database and logical.database.columns[1]
      kinds[wording.table(logical)] = wording.kind(logical) .. (by and " by " .. by or "")
    end
    return kinds, (outcome.stdout:gsub("\n *# +", " ")), rules
  end

  it("lists the keys, with what each would cover", function()
    assert.matches("^key +sharded +child +broadcast +single +foreign keys refused\npost_id +3 +0 +3 +1 +1\n"
      .. "users.id +2 +2 +2 +1 +2\n", init(BLOG).stdout)
  end)

  it("follows the foreign keys, and says which it cannot keep", function()
    local kinds, text, rules = drafted(BLOG, "--key", "users.id", "--sources", "3")
    assert.same({
      users = "sharded by id", posts = "sharded by author_id", comments = "child by posts",
      post_tags = "child by posts", tags = "broadcast", regions = "broadcast", ["public.audit"] = "single",
    }, kinds)
    assert.equal(3, #rules.sources)
    assert.matches("REFUSED: the foreign key (user_id) -> users (id). Drop it", text, 1, true)
    assert.matches("REFUSED, line 11: ALTER TABLE users ADD FOREIGN KEY (pinned_id)", text, 1, true)
  end)

  it("binds no table whose foreign key may cross keys", function()
    local kinds, text = drafted(BLOG, "--key", "users.id", "--key", "comments.user_id")
    assert.equal("sharded by user_id", kinds.comments)
    assert.matches("REFUSED: the foreign key (post_id) -> posts (id)", text, 1, true)
  end)

  it("binds a tenant's tables in a dump, whatever their names", function()
    local kinds, text, rules = drafted(DUMP, "--key", "tenantid")
    assert.same({
      tenant = "sharded by id", product = "sharded by tenantId", no = "sharded by tenantId",
      ["line: #1"] = "child by no", ["archive.product"] = "single", ["public.event"] = "single",
      ["public.event_1"] = "single",
    }, kinds)
    assert.equal(rules:table(nil, "Tenant").binding, rules:table(nil, "no").binding)
    assert.matches("CHECK: (product_id) -> product (id) leaves out the key", text, 1, true)
    assert.equal("child by product", drafted(DUMP, "--key", "tenantId", "--references", "across").no)
  end)

  it("writes a new file that passes the check, and overwrites none", function()
    local path = folder .. "/rules.yaml"
    assert.equal(0, init(DUMP, "--key", "Tenant.id", "--output", path).status)
    local checked, written = process.run { "build/moonshard", "check", "--strict", path }, process.read_file(path)
    assert.same({ 0, "" }, { checked.status, checked.stderr })
    assert.matches("\nschema: schema.sql\n", written, 1, true)
    assert.matches("File exists", init(BLOG, "--key", "users.id", "--output", path).stderr)
    assert.equal(written, process.read_file(path))
  end)

  it("names what is wrong with a key", function()
    for key, message in pairs {
      tenant_id = 'did you mean "tenantId"', id = "as in --key Tenant.id", day = "INTERVAL",
      ["event.tenantId"] = "partitions",
    } do
      local outcome = init(DUMP, "--key", key)
      assert.same({ 1, "" }, { outcome.status, outcome.stdout })
      assert.matches(message, outcome.stderr, 1, true)
    end
  end)
end)
