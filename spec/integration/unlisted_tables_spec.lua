local sessions = require "spec.support.sessions"
local unlisted_tables = require "moonshard.admin.check.unlisted_tables"

describe("check --connect", function()
  it("warns of a table in no rule only if it exists on several data sources", function()
    local w = sessions.world()
    finally(function() w.close() end)
    local sources = w.engine.rules.source_names
    w:on(sources[1], "CREATE TABLE forgotten (id int)")
    assert.same({}, unlisted_tables(w.engine))
    w:on(sources[2], "CREATE TABLE forgotten (id int)")
    local findings = unlisted_tables(w.engine)
    assert.equal(1, #findings)
    assert.matches('table "forgotten" is in no rule but exists on', findings[1].message, 1, true)
  end)
end)
