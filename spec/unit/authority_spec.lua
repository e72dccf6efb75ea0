local config = require "moonshard.config"

local function load(text)
  return config.parse("dataSources: {ds: {url: 'postgresql://127.0.0.1/ds'}}\n" .. text)
end

describe("the users in the rules", function()
  it("are read in each of ShardingSphere's forms", function()
    assert.same({
      { name = "root", password = "a", vars = {} },
      { name = "me@work", host = "10.%", password = "b", vars = { tenant = 7, zip = "007" } },
    }, load([[
authority:
  users:
  - {user: root@%, password: a, admin: true}
  - {user: me@work@10.%, password: b, vars: {tenant: 7, zip: "007"}}
  privilege: {type: ALL_PERMITTED}]]).users)
    assert.same({ { name = "root", password = "a:b", vars = {} } },
      load("rules:\n- !AUTHORITY\n  users: ['root@:a:b']\n  provider: {type: ALL_PRIVILEGES_PERMITTED}").users)
  end)

  it("are shut out by a fault, which does not stop an embedded engine", function()
    for _, section in ipairs {
      '{users: [{user: app, password: "$${MOONSHARD_SPEC_UNSET}"}]}',
      '{users: [{user: app, password: a, vars: {tenant: "$${MOONSHARD_SPEC_UNSET}"}}]}',
      '{users: [{user: app, password: "SCRAM-SHA-256$4096:cut"}]}',
      "{users: [{user: app, password: a}], privilege: {type: DATABASE_PERMITTED}}",
      "{users: [{user: app, password: a}], privilege: DATABASE_PERMITTED}",
      "{users: [app]}", "everyone",
    } do
      local rules = load("authority: " .. section)
      assert.same({}, rules.users or {}, section)
      assert.matches("moonshard serve", rules.warnings[1].message)
    end
  end)
end)
