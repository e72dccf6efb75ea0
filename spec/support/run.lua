-- Starts busted inside the interpreter, so that specs find modules as users' scripts do.
require("busted.runner")({ standalone = false })
