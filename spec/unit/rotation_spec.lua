local config = require "moonshard.config"
local errors = require "moonshard.util.errors"
local fingerprint = require "moonshard.topology.fingerprint"
local process = require "spec.support.process"
local rotation = require "moonshard.admin.rotation"

local RULES = [[
dataSources: {ds_0: {url: "postgres://app@127.0.0.1:1/shop"}}
rules:
- !ENCRYPT
  tables:
    acct: {columns: {card: {cipher: {name: sealed, encryptorName: c}%s}}}
  encryptors: {c: %s, a: %s}
]]
local ASSISTED = ", assistedQuery: {name: lookup, encryptorName: a}"

local function keyed(type, digit) return ("{type: %s, props: {key: '%s'}}"):format(type, digit:rep(64)) end
local function aes(password) return ("{type: AES, props: {aes-key-value: %s}}"):format(password) end
local function text(cipher, assisted) return RULES:format(assisted and ASSISTED or "", cipher, assisted or cipher) end

describe("key rotation", function()
  local folder
  setup(function() folder = process.make_folder() end)
  teardown(function() process.remove_folder(folder) end)

  local function load(old, new)
    process.write_file(folder .. "/old.yaml", old)
    return config.load(process.write_file(folder .. "/new.yaml", "previous: old.yaml\n" .. new))
  end
  local function refusal(fn, ...) return select(2, errors.try(fn, ...)).message end
  local FIRST, SECOND = text(keyed("AES_GCM", "1"), keyed("HMAC", "2")), text(keyed("AES_GCM", "3"), keyed("HMAC", "4"))

  it("counts a table with another key as changed, and no other", function()
    local rules = load(FIRST, SECOND)
    assert.same({ { name = "acct" } }, fingerprint.changed(rules.previous, rules))
    rules = load(FIRST, FIRST)
    assert.same({}, fingerprint.changed(rules.previous, rules))
    assert.is_nil(rotation.new(rules, nil, "acct"))
  end)

  it("encrypts rows anew, and leaves NULL and other columns as they are", function()
    local rules = load(FIRST, SECOND)
    local old, new = rules.previous:encrypted_columns(nil, "acct")[1], rules:encrypted_columns(nil, "acct")[1]
    local rotating = rotation.new(rules, nil, "acct")
    local names = rotating:with_ciphers { "lookup", "note" }
    assert.same({ "lookup", "note", "sealed" }, names)
    local rewrite = rotating:rewriter(names)
    local rows = rewrite(("x\ta\\tb\t%s\n\\N\t\t\\N\n"):format(old.cipher.encryptor.encrypt "é\t1"))
    local lookup, sealed = rows:match "^(%x+)\ta\\tb\t(%S+)\n\\N\t\t\\N\n$"
    assert.same({ new.assisted.encryptor.encrypt "é\t1", "é\t1" }, { lookup, new.cipher.encryptor.decrypt(sealed) })
    assert.matches("cannot encrypt acct.card anew: a stored value is not ciphertext", refusal(rewrite, rows))
  end)

  it("refuses what it cannot keep working", function()
    local function reason(old, new) return refusal(rotation.new, load(old, new), nil, "acct") end
    assert.matches("one%-way", reason(text(keyed("HMAC", "1")), text(keyed("HMAC", "2"))))
    assert.matches("unique keys", reason(text(aes "one"), text(keyed("AES_GCM", "1"))))
    assert.matches("different columns", reason(text(keyed("AES_GCM", "1")), SECOND))
  end)

  it("refuses a new key that has the old one's short hash", function()
    local seen, first, second = {}, nil, nil
    for n = 1, math.huge do
      local props = { ["aes-key-value"] = "k" .. n, ["digest-algorithm-name"] = "SHA-1" }
      local short = fingerprint.of_key { definition = { plugin = { name = "AES" }, props = props } }
      first, second, seen[short] = seen[short], "k" .. n, "k" .. n
      if first then break end
    end
    assert.matches("make another key", refusal(load, text(aes(first)), text(aes(second))))
  end)
end)
