std = "luajit"
max_line_length = 120
exclude_files = { "build" }

files["bindings/nginx"] = { std = "ngx_lua" }
files["rules/orders/api.lua"] = { std = "ngx_lua" }
files["spec"] = { std = "+busted" }
files["spec/stress/soak/service.lua"] = { std = "ngx_lua" }
files["spec/nginx"] = {
  read_globals = { "engine", "ngx", "in_use", "kill_after", "kill_when", "write_both", "begun", "SLEEP", "MANY" },
  globals = { "kept" },
}
