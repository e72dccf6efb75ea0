local config = require "moonshard.config"

local function parse(text)
  return config.parse("dataSources: {a: {url: 'postgresql://h/d'}}\n" .. text)
end

local function problem(text)
  local ok, failure = pcall(parse, text)
  assert.is_false(ok)
  return failure.message
end

describe("limits in the rules", function()
  it("have defaults", function()
    assert.same({ catalog_age = 60, statement_timeout = 0,
      held_rows = 1000000, held_bytes = 256 * 2 ^ 20, read_connections = 4,
      rows = 100000000, bytes = 16 * 2 ^ 30, allow_gather = true, require_key = false,
      consistent_reads = true }, parse("").limits)
  end)

  it("are read from props", function()
    local rules = parse "props: {max-gather-rows: 5, max-gather-bytes: 2 MB, allow-gather: false}"
    assert.same({ catalog_age = 60, statement_timeout = 0,
      held_rows = 5, held_bytes = 2 ^ 21, read_connections = 4,
      rows = 5, bytes = 2 ^ 21, allow_gather = false, require_key = false,
      consistent_reads = true }, rules.limits)
    assert.same({}, rules.ignored)
    assert.equal(1000, parse("props: {max-gather-bytes: 1000}").limits.bytes)
    assert.equal(500 * 2 ^ 20, parse("props: {max-gather-bytes: 1GB}").limits.held_bytes)
  end)

  it("stop the load when wrong or misspelt", function()
    assert.matches(":2: props.max%-gather%-rows must be at least 1", problem "props: {max-gather-rows: 0}")
    assert.matches("a size such as 64MB", problem "props: {max-gather-bytes: 1 ton}")
    assert.matches("must be true or false", problem "props: {allow-gather: never}")
    assert.matches('did you mean "allow%-gather"', problem "props: {allow_gather: false}")
  end)

  it("can require a key of every sharded table", function()
    local rules = parse "props: {require-sharding-key: true}\nrules:\n- !SHARDING {tables: {T: }, broadcastTables: [b]}"
    assert.is_true(rules:table(nil, "t").requires_key)
    assert.is_true(rules:table(nil, "T").requires_key)
    assert.is_nil(rules:table(nil, "b").requires_key)
  end)

  it("take auditors as a required key", function()
    local text = [[
rules:
- !SHARDING
  tables: {own: {auditStrategy: {auditorNames: [keyed]}}, exempt: {auditStrategy: {auditorNames: []}}, plain: }
  auditors: {keyed: {type: DML_SHARDING_CONDITIONS}}
]]
    local rules = parse(text)
    assert.is_true(rules:table(nil, "own").requires_key)
    assert.is_nil(rules:table(nil, "plain").requires_key)
    rules = parse(text .. "  defaultAuditStrategy: {auditorNames: [keyed], allowHintDisable: true}")
    assert.is_true(rules:table(nil, "plain").requires_key)
    assert.is_nil(rules:table(nil, "exempt").requires_key)
    assert.matches('no auditor is defined as "keyd"', problem((text:gsub("%[keyed", "[keyd"))))
    assert.matches("must be one of DML_SHARDING_CONDITIONS", problem((text:gsub("DML_", ""))))
  end)
end)
