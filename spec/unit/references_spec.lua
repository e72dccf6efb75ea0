local references = require "moonshard.sql.references"

-- The tables and functions that a body names, sorted. A written table has a "!".
local function named(body)
  local found, names = references.of_body("plpgsql", body), {}
  for _, use in ipairs(found.tables) do
    names[#names + 1] = use.name .. ((use.events.insert or use.events.update or use.events.delete) and "!" or "")
  end
  for _, call in ipairs(found.code) do names[#names + 1] = call.name ~= "concat" and call.name .. "()" or nil end
  table.sort(names)
  return found.unknown or table.concat(names, " ")
end

describe("a PL/pgSQL body", function()
  for body, expected in pairs {
    ["DECLARE r t%ROWTYPE; a ALIAS FOR $1; b int NOT NULL := f(); c text COLLATE \"C\" DEFAULT g(); d int = h(); "
      .. "BEGIN r.x := 1; $1 := 2; b:=-1; v[i()] = j(); END"] = "f() g() h() i() j()",
    ["#variable_conflict use_column\n<<top>> DECLARE c NO SCROLL CURSOR (k int) IS TABLE a; BEGIN OPEN c(k := f()); "
      .. "OPEN d FOR SELECT 1 FROM b; FETCH ABSOLUTE g() FROM c INTO x; FETCH c INTO x; MOVE FORWARD ALL IN c; "
      .. "CLOSE c; END top;"] = "a b f() g()",
    ["BEGIN IF f() THEN NULL; ELSIF count(*) > 0 FROM a THEN x := n FROM b; ELSE PERFORM g(); END IF; END"]
      = "a b count() f() g()",
    ["BEGIN CASE f() WHEN 1, g() THEN NULL; END CASE; CASE WHEN h() THEN NULL; ELSE NULL; END CASE; END"]
      = "f() g() h()",
    ["BEGIN FOR i IN 1..10 LOOP NULL; END LOOP; FOR i IN REVERSE f()..n BY g() LOOP EXIT WHEN h(); END LOOP; "
      .. "FOR i IN 1..n LOOP CONTINUE; END LOOP; FOR r IN SELECT * FROM a ORDER BY 1 LOOP NULL; END LOOP; "
      .. "FOR r IN (TABLE b ORDER BY 1) LOOP NULL; END LOOP; FOREACH x SLICE 1 IN ARRAY k() LOOP NULL; END LOOP; "
      .. "WHILE m() LOOP NULL; END LOOP; END"] = "a b f() g() h() k() m()",
    ["BEGIN SELECT 1, 2 INTO STRICT x, r.y FROM a FOR UPDATE OF a; INSERT INTO b VALUES (1), (2) RETURNING n INTO x; "
      .. "WITH c AS (DELETE FROM c RETURNING *) INSERT INTO d TABLE c; GET DIAGNOSTICS x = ROW_COUNT; END"]
      = "a b! c! d!",
    ["BEGIN RAISE NOTICE 'FROM z; %', f() USING HINT = g(), COLUMN := h(); ASSERT k(), 'm'; -- TABLE y;\n"
      .. "EXCEPTION WHEN unique_violation OR SQLSTATE '22012' THEN RAISE; WHEN OTHERS THEN CALL p(); END"]
      = "f() g() h() k() p() sqlstate()",
    ["BEGIN RETURN QUERY TABLE a; RETURN NEXT f(); RETURN NEXT; RETURN; END"] = "a f()",
    ["BEGIN x := CASE WHEN a THEN f() END; close := g(); END"] = "f() g()",
    ["BEGIN RETURN QUERY EXECUTE q; END"] = "runs dynamic SQL",
    ["BEGIN FOR r IN EXECUTE q LOOP NULL; END LOOP; END"] = "runs dynamic SQL",
    ["BEGIN OPEN c FOR EXECUTE q; END"] = "runs dynamic SQL",
  } do
    it("names " .. expected, function() assert.same(expected, named(body), body) end)
  end

  it("is unknown if it cannot be read", function()
    assert.matches("cannot be read", named "BEGIN SELEC 1; END")
    assert.same("is written in plperl", references.of_body("plperl", "return 1").unknown)
  end)
end)
