-- The built-in encryptors. What each one stores is a released format.
local plugin = require "moonshard.plugin"

local crypto = plugin.crypto

local function key_from_hex(props, name, length)
  local key = props[name] and crypto.from_hex(props[name])
  if not key or #key ~= length then plugin.refuse("%s must be %d hexadecimal digits", name, 2 * length) end
  return key
end

local function decrypted(text)
  return text or error("a stored value is not ciphertext under this key", 0)
end

local function block_encryptor(name, key, iv, encode, decode)
  if not crypto.block(name, key, iv, true, "") then plugin.refuse("this OpenSSL has no %s", name) end
  return {
    deterministic = true,
    encrypt = function(text)
      return encode(crypto.block(name, key, iv, true, text))
    end,
    decrypt = function(stored)
      return decrypted(crypto.block(name, key, iv, false, decode(stored)))
    end,
  }
end

local aes = {
  kind = "encryptor",
  name = "AES",
  props = {
    ["aes-key-value"] = { type = "string", required = true },
    ["digest-algorithm-name"] = {
      type = "string", default = "SHA-1", one_of = { "MD5", "SHA-1", "SHA-224", "SHA-256", "SHA-384", "SHA-512" },
    },
  },
  new = function(props)
    local digest = assert(crypto.digest((props["digest-algorithm-name"]:gsub("-", "")), props["aes-key-value"]))
    return block_encryptor("AES-128-ECB", digest:sub(1, 16), nil, crypto.to_base64, crypto.from_base64)
  end,
}

local sm4 = {
  kind = "encryptor",
  name = "SM4",
  props = {
    ["sm4-key"] = { type = "string", required = true },
    ["sm4-iv"] = { type = "string" },
    ["sm4-mode"] = { type = "string", required = true, one_of = { "ECB", "CBC" } },
    ["sm4-padding"] = { type = "string", one_of = { "PKCS5Padding", "PKCS7Padding" } }, -- the same for 16-byte blocks
  },
  new = function(props)
    local mode, key = props["sm4-mode"], key_from_hex(props, "sm4-key", 16)
    local iv = mode == "CBC" and key_from_hex(props, "sm4-iv", 16) or nil
    return block_encryptor("SM4-" .. mode, key, iv, crypto.to_hex, crypto.from_hex)
  end,
}

local md5 = {
  kind = "encryptor",
  name = "MD5",
  props = { salt = { type = "string", default = "" } },
  new = function(props)
    return {
      deterministic = true,
      encrypt = function(text)
        return crypto.to_hex(crypto.digest("MD5", text .. props.salt))
      end,
    }
  end,
}

local GCM_VERSION = "v1:"

local aes_gcm = {
  kind = "encryptor",
  name = "AES_GCM",
  props = { key = { type = "string", required = true } },
  new = function(props)
    local key = key_from_hex(props, "key", 32)
    return {
      encrypt = function(text)
        return GCM_VERSION .. crypto.to_base64(assert(crypto.seal(key, text)))
      end,
      decrypt = function(stored)
        local body = stored:sub(1, #GCM_VERSION) == GCM_VERSION and stored:sub(#GCM_VERSION + 1)
        return decrypted(body and crypto.open(key, crypto.from_base64(body)))
      end,
    }
  end,
}

local hmac = {
  kind = "encryptor",
  name = "HMAC",
  props = { key = { type = "string", required = true } },
  new = function(props)
    local key = key_from_hex(props, "key", 32)
    return {
      deterministic = true,
      encrypt = function(text)
        return crypto.to_hex(crypto.digest("SHA256", text, key))
      end,
    }
  end,
}

return { aes, sm4, md5, aes_gcm, hmac }
