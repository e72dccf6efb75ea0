-- Makes and tests key check values: what a data source keeps to tell whether a process has a column's key.
-- They use only `encrypt` and `decrypt`, so they serve any encryptor. docs/metadata.md has the format.
local cipher = require "moonshard.ffi.cipher"
local random = require "moonshard.ffi.random"

local check_values = {}

---@class moonshard.CheckValue
---@field sealed_probe? string
---@field open_probe? string
---@field digest? string

local RANDOM_DIGITS, CHECK_DIGITS = 24, 8
-- An open probe lets anyone test guesses of the key. With a digest this short, one wrong guess in 65,536 passes too.
local OPEN_DIGEST_BYTES = 2

local function sha256(text)
  return assert(cipher.digest("SHA256", text))
end

-- Digits, because a user's format-preserving encryptor may take nothing else.
local function digits_of(text, count)
  return (sha256(text):sub(1, count):gsub(".", function(byte) return byte:byte() % 10 end))
end

local function with_check_digits(digits)
  return digits .. digits_of(digits, CHECK_DIGITS)
end

local function open_digest(stored, probe)
  return cipher.to_hex(sha256(stored.encryptor.encrypt(probe)):sub(1, OPEN_DIGEST_BYTES))
end

local function make(rule, stored)
  local probe = with_check_digits(digits_of(random.uuid(4, false), RANDOM_DIGITS))
  if rule.cipher.encryptor.decrypt then
    local digest = stored ~= rule.cipher and stored.encryptor.encrypt(probe) or nil
    return { sealed_probe = rule.cipher.encryptor.encrypt(probe), digest = digest }
  end
  return { open_probe = probe, digest = open_digest(stored, probe) }
end

local function matches(rule, stored, value)
  if value.open_probe then return value.digest == open_digest(stored, value.open_probe) end
  local probe = rule.cipher.encryptor.decrypt(value.sealed_probe)
  return probe == with_check_digits(probe:sub(1, RANDOM_DIGITS))
    and (stored == rule.cipher or value.digest == stored.encryptor.encrypt(probe))
end

---@param rule moonshard.EncryptedColumn
---@param stored moonshard.BackingColumn its cipher or assisted column
---@param value moonshard.CheckValue
---@return boolean
function check_values.matches(rule, stored, value)
  local ok, matched = pcall(matches, rule, stored, value)
  return ok and matched
end

---@param rule moonshard.EncryptedColumn
---@param stored moonshard.BackingColumn
---@return moonshard.CheckValue? value nil if the encryptor rejects the probe, or is one-way and random
function check_values.make(rule, stored)
  local ok, value = pcall(make, rule, stored)
  return ok and check_values.matches(rule, stored, value) and value or nil
end

---@param rule moonshard.EncryptedColumn with an encryptor that decrypts
---@param ciphertext string of a stored row
---@param assisted string? that row's assisted column, to test that too
---@return boolean
function check_values.fits_row(rule, ciphertext, assisted)
  local ok, fits = pcall(function()
    local text = rule.cipher.encryptor.decrypt(ciphertext)
    return not assisted or rule.assisted.encryptor.encrypt(text) == assisted
  end)
  return ok and fits
end

return check_values
