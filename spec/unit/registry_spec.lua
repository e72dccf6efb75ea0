describe("registry", function()
  local registry

  -- A registry of its own keeps these plugins out of the other specs.
  before_each(function() registry = dofile(assert(package.searchpath("moonshard.registry", package.path))) end)

  local function failure(fn, ...)
    local ok, caught = pcall(fn, ...)
    assert.is_false(ok)
    return tostring(caught)
  end

  local function order_of(...)
    for _, plugin in ipairs { ... } do
      plugin.kind = "decorator"
      registry.register(plugin)
    end
    local names = {}
    for i, plugin in ipairs(registry.ordered "decorator") do names[i] = plugin.name end
    return table.concat(names, " ")
  end

  local function converted(schema, value)
    local plugin = { kind = "algorithm", name = "a", props = { p = schema }, new = function(props) return props end }
    return registry.instantiate(plugin, { p = value }).p
  end

  it("finds a plugin by kind and by its name in any case", function()
    local plugin = registry.register { kind = "decorator", name = "Audit" }
    assert.equal(plugin, registry.register(plugin))
    assert.equal(plugin, registry.find("decorator", "AUDIT"))
    assert.is_nil(registry.find("algorithm", "Audit"))
    assert.same({ "Audit" }, registry.names "decorator")
  end)

  it("rejects malformed plugins", function()
    registry.register_built_in { kind = "decorator", name = "taken" }
    for part, plugin in pairs {
      ["a kind and a name"] = { kind = "decorator" },
      ['did you mean "algorithm"'] = { kind = "algoritm", name = "a" },
      ["new must be a function"] = { kind = "key_generator", name = "a" },
      ["own rewriting has that name"] = { kind = "decorator", name = "TAKEN" },
      ["after must be"] = { kind = "decorator", name = "a", after = { 1 } },
      ["needs a type"] = { kind = "decorator", name = "a", props = { p = { type = "int" } } },
      ['mean "default"'] = { kind = "decorator", name = "a", props = { p = { type = "string", defualt = "" } } },
      ["default that must be"] = { kind = "decorator", name = "a", props = { p = { type = "string", default = 1 } } },
    } do
      assert.matches(part, failure(registry.register, plugin), 1, true)
    end
  end)

  it("orders by before and after, else by registration", function()
    assert.equal("b a c", order_of({ name = "a", after = { "B", "absent" } }, { name = "b" }, { name = "c" }))
    assert.equal("d b a c", order_of { name = "d", before = "b" })
  end)

  it("names a cycle", function()
    assert.matches("a after b after a", failure(order_of, { name = "a", after = "b" }, { name = "b", after = "a" }))
  end)

  it("converts props from text", function()
    assert.equal(-12, converted({ type = "integer" }, "-12"))
    assert.equal(1500, converted({ type = "number" }, "1.5e3"))
    assert.is_false(converted({ type = "boolean", default = true }, "False"))
    assert.is_false(converted { type = "boolean", default = false })
    assert.equal("Days", converted({ type = "string", one_of = { "Days" } }, "DAYS"))
  end)

  it("rejects props that do not fit", function()
    for _, case in ipairs {
      { { type = "integer" }, "1.5", "an integer" },
      { { type = "integer" }, "0x10", "an integer" },
      { { type = "integer" }, "010", "leading zeros" },
      { { type = "integer" }, "9007199254740993", "2^53" },
      { { type = "integer", min = 1 }, "0", "at least 1" },
      { { type = "number", max = 1 }, "1.5", "at most 1" },
      { { type = "number" }, "nan", "a number" },
      { { type = "boolean" }, "1", "true or false" },
      { { type = "string", one_of = { "a", "b" } }, "c", "one of a, b" },
      { { type = "string", required = true }, nil, "is required" },
    } do
      assert.matches(case[3], failure(converted, case[1], case[2]), 1, true)
    end
  end)

  it("names the plugin whose new fails", function()
    local plugin = { kind = "key_generator", name = "g", new = function(_, why) error(why, 0) end }
    assert.equal('key generator "g": no clock', failure(registry.instantiate, plugin, nil, "no clock"))
  end)
end)
