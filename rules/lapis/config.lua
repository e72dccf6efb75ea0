-- The only Lua file of the application that knows about moonshard.
require("moonshard.lapis").install()

local config = require "lapis.config"

config({ "development", "production" }, { postgres = { rules = "rules.yaml" } })
config("production", { code_cache = "on", num_workers = 2 })
