-- What a value must keep when it leaves its shard as text: its type, its collation and its name.
local world = require "spec.support.world"

local SETUP = {
  "CREATE DOMAIN rating AS int NOT NULL CHECK (VALUE > 0)",
  'CREATE DOMAIN tag AS text COLLATE "C"',
  "CREATE DOMAIN small AS int",
  'CREATE TYPE note AS (body text COLLATE "C", stars small)',
  "CREATE FUNCTION kind_of(rating) RETURNS text LANGUAGE sql IMMUTABLE RETURN 'rating'",
  "CREATE FUNCTION kind_of(int) RETURNS text LANGUAGE sql IMMUTABLE RETURN 'number'",
  [[ALTER TABLE customer ADD stars rating DEFAULT 3, ADD size small DEFAULT 9, ADD memo note,
    ADD bytes text COLLATE "C", ADD swedish text COLLATE "sv-x-icu"]],
  "UPDATE customer SET bytes = name, swedish = town, memo = ROW(name, 1)::note",
  "ALTER DOMAIN small ADD CHECK (VALUE < 5) NOT VALID",
  "CREATE FUNCTION ceiling_now() RETURNS int LANGUAGE sql STABLE RETURN 10",
  "CREATE DOMAIN capped AS int CHECK (VALUE < ceiling_now())",
  "ALTER TABLE customer ADD quota capped DEFAULT 9",
  "CREATE OR REPLACE FUNCTION ceiling_now() RETURNS int LANGUAGE sql STABLE RETURN 5",
}

local CASES = {
  { "a domain",
    "SELECT kind_of(stars), pg_typeof(stars), rank() OVER (ORDER BY id) FROM customer",
    "SELECT kind_of(stars), count(*) FROM customer GROUP BY stars",
    "SELECT kind_of(r) FROM (SELECT 2::rating AS r FROM word) q, town" },
  { "a domain that forbids NULL, after an outer join",
    [[SELECT kind_of(stars), stars FROM (SELECT stars FROM sale LEFT JOIN customer c ON c.id = customer_id
      ORDER BY sale_id LIMIT 100) q, town]] },
  { "a value that breaks a constraint which was never validated, or is not immutable",
    "SELECT size, quota, rank() OVER (ORDER BY id) FROM customer" },
  { "such a value in a whole row",
    "SELECT to_jsonb(c), c::text, c IS NULL, rank() OVER (ORDER BY id) FROM customer c",
    "SELECT json_agg(c ORDER BY id), count(c.*) FROM town LEFT JOIN customer c ON c.id < 3" },
  { "a type's modifier",
    "SELECT name::varchar(3), id::numeric(30, 2), rank() OVER (ORDER BY id) FROM customer",
    "SELECT town::char(2), count(*) FROM customer GROUP BY 1" },
  { "a domain in rows that are locked",
    "SELECT name, stars FROM customer ORDER BY stars, name, id LIMIT 3 FOR UPDATE" },
  { "the collation of a domain or a field",
    "SELECT t FROM (SELECT word::tag AS t FROM word) q, town ORDER BY t",
    "SELECT (memo).body, count(*) FROM customer GROUP BY 1 ORDER BY 1" },
  { "an implicit collation in a set operation",
    "SELECT bytes FROM customer UNION ALL SELECT swedish FROM customer",
    [[SELECT bytes FROM customer UNION SELECT 'Öland' COLLATE "sv-x-icu" ORDER BY 1]] },
  { "an explicit collation",
    [[SELECT bytes COLLATE "sv-x-icu" FROM customer UNION SELECT bytes FROM customer ORDER BY 1]],
    [[SELECT max(town COLLATE "sv-x-icu") > max(bytes) FROM customer]],
    [[SELECT town COLLATE "sv-x-icu" > min(bytes) FROM customer GROUP BY town COLLATE "sv-x-icu"]] },
  { "a row's type",
    "SELECT coalesce(w, '(none,0,)')::text FROM customer LEFT JOIN word w ON w.word = town",
    "SELECT count(*) FROM word w, town WHERE nullif(coalesce(w.*, '(eve,1,)'), w) IS NULL",
    "SELECT w::text, w IS NULL, ROW(w.*, 1)::text FROM customer LEFT JOIN word w ON w.word = name" },
  { "the names of a row's fields under column aliases",
    "SELECT to_json(w) FROM word w (a, b), town",
    "SELECT to_json(w), count(*) FROM word w (a, b), town GROUP BY a" },
  { "the name that XML takes from a column",
    "SELECT xmlforest(state, units)::text FROM sale GROUP BY state, units",
    "SELECT xmlelement(NAME s, xmlattributes(state))::text FROM sale GROUP BY state" },
  { "the name that a subquery takes from a function in its FROM",
    "SELECT (SELECT * FROM abs(-1) AS one), count(*) FROM sale",
    "SELECT * FROM (SELECT (SELECT * FROM abs(-1) AS one) FROM word) q, town" },
}

describe("rows that leave their shards keep", function()
  local w
  lazy_setup(function()
    w = world.new { setup = require "spec.fixtures.rows" }
    for _, sql in ipairs(SETUP) do assert(w:same(sql)) end
  end)
  lazy_teardown(function() w:close() end)

  for _, case in ipairs(CASES) do
    it(case[1], function()
      for i = 2, #case do assert.is_truthy(w:same(case[i])) end
    end)
  end
end)
