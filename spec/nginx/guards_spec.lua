local hostile = require "spec.support.hostile_texts"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local CONFIGURATION = nginx.LOAD_MODULES .. [==[
daemon off; user root; pid nginx.pid; error_log stderr;
events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  init_by_lua_block { package.path, package.cpath = %q, %q }
  init_worker_by_lua_block {
    ngx.timer.at(0, function()
      local hostile = require "spec.support.hostile_texts"
      for _, case in ipairs(hostile.cases) do
        io.write(case[1], ": ", coroutine.wrap(hostile.outcome)(case), "\n")
      end
      io.flush()
      os.execute("kill -QUIT " .. require("ngx.process").get_master_pid())
    end)
  }
}
]==]

describe("the parser's guards", function()
  it("hold in a coroutine of an nginx worker", function()
    local folder = process.make_folder()
    finally(function() process.remove_folder(folder) end)
    local file = process.write_file(folder .. "/nginx.conf", CONFIGURATION:format(package.path, package.cpath))
    local run = process.run { "timeout", "120", nginx.PROGRAM, "-e", "stderr", "-p", folder, "-c", file }
    local expected = {}
    for i, case in ipairs(hostile.cases) do expected[i] = case[1] .. ": " .. case[2] .. "\n" end
    assert.equal(table.concat(expected), run.stdout, run.stderr)
    assert.equal(0, run.status)
  end)
end)
