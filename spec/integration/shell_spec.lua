local lfs = require "lfs"
local process = require "spec.support.process"
local pty = require "spec.support.pty"
local shards = require "spec.support.shards"

local CTRL_C, CTRL_D, UP, BACKSPACE = "\3", "\4", "\27[A", "\127"
local NO_DATABASE = "spec/fixtures/rules.yaml"

describe("the prompts", function()
  local s, t, history
  lazy_setup(function()
    s = shards.new()
    history = s.folder .. "/history"
    assert.equal(0, process.run({ "build/moonshard", "run", s.rules },
      "INSERT INTO customer (id, name) VALUES (1, 'Ann'), (2, 'Bo')").status)
  end)
  lazy_teardown(function() s:close() end)
  after_each(function()
    if t then t:close() end
    t = nil
  end)

  local function start(prompt, ...)
    if t then t:close() end
    t = pty.start { "LC_ALL=C", "MOONSHARD_HISTORY=" .. history, "build/moonshard", ... }
    return t:expect(prompt)
  end

  local function enter(line, prompt)
    return t:type(line .. "\r"):expect("\n" .. (prompt or "moonshard=> "))
  end

  local function piped(input, ...)
    return process.run({ "build/moonshard", ... }, input)
  end

  describe("shell on a terminal", function()
    before_each(function() start("moonshard=> ", "shell", s.rules) end)

    it("shows in the prompt what is open", function()
      enter("SELECT", "moonshard-> ")
      enter("(", "moonshard(> ")
      enter("'a;", "moonshard'> ")
      assert.matches("a;%+\n\\q\n%(1 row%)", enter("\\q') AS x;"))
      enter("BEGIN;", "moonshard=*> ")
      assert.matches("ERROR: syntax error.*LINE 1: SELEC 1\n        %^", enter("SELEC 1;", "moonshard=!> "))
      t:type(CTRL_D):expect("rolled back")
      assert.equal(0, t:status())
    end)

    it("edits UTF-8 by character, whatever the locale", function()
      assert.matches("\né東!\n", enter("SELECT 'é東京" .. BACKSPACE .. "' || '!';"))
    end)

    it("completes tables and commands, and takes a pasted tab as text", function()
      t:type("SELECT name FROM cus\t"):expect("tomer ")
      assert.matches("\nBo\n", enter("WHERE id = 2;"))
      t:type("\\tim\t"):expect("ing ")
      assert.matches("Timing is on", enter(""))
      assert.matches("\n +9\n%(1 row%)\nTime: %d+%.%d+ ms", enter("SELECT ascii('\t');"))
      t:type("\\d s\t"):expect("sale  state")
    end)

    it("keeps each statement whole in a private history", function()
      enter("SELECT 6 *", "moonshard-> ")
      enter("7;")
      enter(" SELECT 'secret';")
      assert.equal("rw-------", lfs.attributes(history, "permissions"))
      assert.is_nil(process.read_file(history):find "secret")
      start("moonshard=> ", "shell", s.rules)
      assert.matches("42\n", enter(UP))
    end)

    it("cancels on every server at Ctrl-C, drops the rest of the line, and goes on", function()
      t:type("SELECT pg_sleep(600) FROM customer; SELECT 6 * 7;\r")
      s:await_sleepers(2)
      local shown = t:type(CTRL_C):expect("\nmoonshard=> ")
      assert.matches("57014", shown)
      assert.is_nil(shown:find "42\n")
      s:await_sleepers(0)
      assert.matches("2\n%(1 row%)", enter("SELECT count(*) FROM customer;"))
    end)

    it("clears the input at Ctrl-C", function()
      enter("SELECT 'a", "moonshard'> ")
      t:type("more"):expect("more")
      t:type(CTRL_C):expect("\nmoonshard=> ")
      assert.matches("42\n", enter("SELECT 6 * 7;"))
      t:type("\\q\r")
      assert.equal(0, t:status())
    end)

    it("shares its session with Lua, where Ctrl-C cancels too", function()
      enter("BEGIN; UPDATE customer SET name = 'Cy' WHERE id = 1;", "moonshard=*> ")
      enter("\\lua", "lua> ")
      assert.matches('{ { name = "Cy" } }', enter("session:query 'SELECT name FROM customer WHERE id = 1'", "lua> "))
      t:type("session:query 'SELECT pg_sleep(600)'\r")
      s:await_sleepers(1)
      t:type(CTRL_C):expect("interrupted\nlua> ")
      s:await_sleepers(0)
      enter("\\q", "moonshard=!> ")
    end)
  end)

  describe("shell with piped input", function()
    it("goes on after an error, names its line, and fails at the end", function()
      local outcome = piped("\239\187\191\\format csv\r\nSELECT\r\n1 +;\r\n\\timin\r\nSELECT 2 AS a", "shell", s.rules)
      assert.same({ 1, "a\n2\n" }, { outcome.status, outcome.stdout })
      assert.matches("^stdin:3: syntax error.*\nstdin:4: there is no command \\timin; did you mean \\timing%?\n$",
        outcome.stderr)
    end)

    it("cancels the statement at Ctrl-C, and stops", function()
      local script = process.write_file(s.folder .. "/slow.sql", "SELECT pg_sleep(600);\nSELECT pg_sleep(600);\n")
      t = pty.start { "sh", "-c", 'exec build/moonshard shell "$0" < "$1"', s.rules, script }
      s:await_sleepers(1)
      t:type(CTRL_C):expect("57014")
      assert.equal(1, t:status())
      s:await_sleepers(0)
    end)

    it("describes tables from the servers, or else from the schema file", function()
      for _, rules in ipairs { s.rules, NO_DATABASE } do
        local outcome = piped('\\d\n\\d SALE;\n\\d "No such"\n', "shell", rules)
        assert.matches("\nsale +| sharded +| +4 | database by customer_id %(INLINE%), table by sale_id", outcome.stdout)
        assert.matches("\ncustomer_id | bigint +| not null.*Primary key: sale_id.*ds_1: sale_0, sale_1", outcome.stdout)
        assert.matches('stdin:3: there is no table "No such"\n$', outcome.stderr)
      end
    end)

    it("explains a statement without running it", function()
      local outcome = piped("\\explain DELETE FROM customer WHERE id = 1;\nDELETE FROM\nsale \\explain\n"
        .. "\\x\nSELECT count(*) FROM customer;\n\\?\n\\q\nnonsense;", "shell", s.rules)
      assert.equal(0, outcome.status)
      assert.matches("customer_1 WHERE id = 1.*sale_1.*RECORD 1 %]%-\ncount | 2\n.*\\reload", outcome.stdout)
      assert.matches("LINE 1: SELEC 1\n        %^", piped("\\explain SELEC 1", "shell", s.rules).stderr)
    end)

    it("explains as the explain command does", function()
      local sql = "SELECT count(*) FROM customer WHERE id IN (1, 2)"
      local expected = process.run { "build/moonshard", "explain", s.rules, sql }
      assert.same(expected, piped("\\explain " .. sql, "shell", s.rules))
    end)

    it("reloads the rules, and keeps the old ones if the new are faulty", function()
      local rules = process.write_file(s.folder .. "/changing.yaml", process.read_file(s.rules))
      local function change(from, to)
        return ("\\lua f = io.open(%q, 'r+'); t = f:read('*a'):gsub(%q, %q); f:seek('set'); f:write(t); f:close()\n")
          :format(rules, from, to) .. "\\reload\n\\d\n"
      end
      local outcome = piped(change("%[state%]", "[other]") .. change("INLINE", "NOLINE"), "shell", rules)
      assert.matches("\nother .*\nother ", outcome.stdout)
      assert.matches("^Reloaded.*NOLINE.*earlier rules stay", outcome.stderr)
    end)
  end)

  describe("shell without a database", function()
    local SQL = "SELECT * FROM customer WHERE id = 1;"

    it("says so, and explains", function()
      assert.matches("No database: statements are explained, not run", start("explain=> ", "shell", NO_DATABASE))
      assert.matches("FROM customer_1", enter(SQL, "explain=> "))
    end)

    it("fails a script that was meant to run, unless it is told to be offline", function()
      local unasked, asked = piped(SQL, "shell", NO_DATABASE), piped(SQL, "shell", NO_DATABASE, "--offline")
      assert.same({ 1, 0, "" }, { unasked.status, asked.status, asked.stderr })
      assert.matches("FROM customer_1", asked.stdout)
    end)
  end)

  describe("--sandbox", function()
    it("gives run, shell and lua throwaway shards with the schema loaded", function()
      local sql = "INSERT INTO customer (id) VALUES (1), (2); SELECT count(*) FROM customer;"
      for _, name in ipairs { "run", "shell" } do
        local outcome = piped(sql, name, NO_DATABASE, "--sandbox", "--format", "csv")
        assert.same({ 0, "count\n2\n" }, { outcome.status, outcome.stdout }, outcome.stderr)
      end
      local outcome = piped("session:query 'SELECT count(*) FROM customer'", "lua", "--sandbox", NO_DATABASE)
      assert.same({ 0, "{ { count = 0 } }\n" }, { outcome.status, outcome.stdout }, outcome.stderr)
    end)
  end)

  describe("lua without a script", function()
    it("prints values, takes several lines, and survives errors", function()
      local outcome = piped("1 +\n1, 'a\\n'\nt = { 2, z = moonshard.null, ['end'] = 0.1 + 0.2 }\nt.t = t\nerror('no')\n"
        .. "function f()\nreturn t\nend\nf()\n", "lua")
      assert.same({ status = 1, stderr = "stdin:1: no\n",
        stdout = '2\t"a\\n"\n{ 2, ["end"] = 0.30000000000000004, t = {...}, z = moonshard.null }\n' }, outcome)
    end)

    it("completes fields, and stops a loop at Ctrl-C", function()
      start("lua> ", "lua")
      t:type("moonshard.vers\t"):expect("ion")
      assert.matches(require "moonshard.version", enter("", "lua> "), 1, true)
      enter("print(6 * 7) while true do", "lua>> ")
      t:type("end\r"):expect("42\n")
      t:type(CTRL_C):expect("interrupted\nlua> ")
      t:type(CTRL_D)
      assert.equal(0, t:status())
    end)
  end)
end)
