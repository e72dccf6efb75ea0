local config = require "moonshard.config"
local environment = require "moonshard.config.environment"

describe("a data source's options", function()
  local function options(query, keys, variables)
    environment.read_with(function(name) return (variables or {})[name] end)
    local text = ("dataSources:\n  ds: {url: 'postgresql://h/d?%s', %s}"):format(query, keys or "")
    local ok, rules = pcall(config.parse, text)
    environment.read_with(os.getenv)
    return ok and rules.sources[1].options or rules.message, ok and rules
  end

  it("take a request for TLS from wherever it is made", function()
    for _, case in ipairs {
      { "require", "", "dataSourceClassName: P, sslMode: require" },
      { "verify-full", "", "dataSourceClassName: P, ssl: true" },
      { "require", "", "dataSourceClassName: P, dataSource.sslmode: require" },
      { "require", "", "dataSourceClassName: P, hikari: {data-source-properties: {ssl-mode: require}}" },
      { "verify-ca", "", "customPoolProps: {sslmode: verify-ca}" },
      { "require", "useSSL=true" },
      { "require", "", "dataSourceClassName: P, sslCert: c.crt" },
      { "prefer", "useSSL=false" },
      { "require", "ssl=true&sslmode=require" },
      { "require", "", "", { PGSSLMODE = "require" } },
      { "require", "ssl=false", "", { PGSSLMODE = "require" } },
      { "verify-full", "useSSL=true", "", { PGSSLMODE = "verify-full" } },
      { "verify-full", "ssl=true", "", { PGSSLMODE = "disable" } },
      { "verify-full", "", "", { PGSSLROOTCERT = "system" } },
      { "prefer", "", "dataSourceClassName: P, accessLog: x, classLoader: y", { PGSSLMODE = "" } },
    } do
      assert.equal(case[1], options(case[2], case[3], case[4]).sslmode, case[2] .. (case[3] or ""))
    end
  end)

  it("list hosts and ports as libpq does, and want a standby for a replica", function()
    local addresses = require "moonshard.config.addresses"
    for written, expected in pairs {
      ["a:1,[::1],b:3/d"] = "a:1,::1:5432,b:3", ["a,b/d?port=7"] = "a:7,b:7", ["/d?host=a,/b&port=,2"] = "a:5432,/b:2",
    } do
      local source = config.parse(("dataSources: {ds: {url: 'postgresql://%s'}}"):format(written)).sources[1]
      assert.same({ expected, "primary" }, { addresses.text(source), source.target })
    end
    local group = config.parse([[
dataSources: {p: {url: 'postgresql://a,b/d'}, r: {url: 'postgresql://a,b/d'}}
rules:
- !READWRITE_SPLITTING
  dataSourceGroups: {g: {writeDataSourceName: p, readDataSourceNames: [r, p]}}]]).sources[1]
    assert.same({ "primary", "prefer-standby" }, { group.target, group.group.replicas[1].target })
  end)

  it("warn when the rules override PGSSLMODE", function()
    local given, rules = options("sslmode=disable", "", { PGSSLMODE = "require" })
    assert.equal("disable", given.sslmode)
    assert.matches("overrides PGSSLMODE=require", rules.warnings[1].message)
  end)

  it("take the schema from the keys beside the URL", function()
    assert.equal("a,b", options("", "dataSourceClassName: P, currentSchema: 'a,b'").currentSchema)
    assert.equal('"Sales"', options("", "customPoolProps: {schema: Sales}").currentSchema)
    assert.equal("sales", options("", "dataSourceClassName: P, hikari: {schema: sales}").currentSchema)
  end)

  it("stop the load rather than drop one of those", function()
    for _, case in ipairs {
      { "allows plain text", "sslrootcert=system&sslmode=prefer" },
      { "allows plain text", "ssl=true&sslmode=disable" },
      { "allows plain text", "sslmode=allow", "customPoolProps: {useSSL: true}" },
      { "two different values for sslmode", "sslmode=disable", "dataSourceClassName: P, sslMode: require" },
      { "two different values for sslmode", "sslmode=require&sslmode=disable" },
      { "two different values for currentSchema", "currentSchema=a", "schema: b" },
      { "sslCrl is not supported", "", "dataSourceClassName: P, sslCrl: c.crl" },
      { "allows plain text", "sslcert=c.crt&sslmode=prefer" },
      { "no sslkey", "sslpassword=x" },
      { "must be one of any, prefer%-standby", "target_session_attrs=master" },
      { "contradicts", "target_session_attrs=standby", "dataSourceClassName: P, targetServerType: primary" },
      { "init%-sql is not supported", "", "dataSourceClassName: P, hikari: {connection-init-sql: SET ROLE a}" },
      { "must be one of", "", "dataSourceClassName: P, sslMode: REQUIRED" },
      { "PGSSLMODE", "", "", { PGSSLMODE = "required" } },
      { "PgBouncer does not pass on", "", "pgbouncer: true, schema: a" },
    } do
      assert.matches(case[1], (options(case[2], case[3], case[4])))
    end
  end)

  it("take a placeholder's default for an empty variable", function()
    assert.equal("shop", options("currentSchema=$${S::shop}", "", { S = "" }).currentSchema)
    assert.equal("other", options("currentSchema=$${S::shop}", "", { S = "other" }).currentSchema)
  end)
end)
