local canonical = require "moonshard.key.canonical"
local key = require "moonshard.key"
local postgres = require "spec.support.postgres"

local function read(text, type_name)
  return canonical.reader(type_name).text(text)
end

local function pick(list)
  return list[math.random(#list)]
end

describe("against PostgreSQL", function()
  local server, database
  setup(function()
    server = postgres.shared()
    database = server:fresh_database()
    server:query(database, [[
      CREATE FUNCTION reading(value text, type text, style text, zone text) RETURNS text LANGUAGE plpgsql
      SET DateStyle = 'ISO' SET TimeZone = 'UTC' AS $$
      DECLARE result text;
      BEGIN
        PERFORM set_config('DateStyle', 'ISO, ' || style, true), set_config('TimeZone', zone, true);
        EXECUTE format('SELECT %L::%s::text', value, type) INTO result;
        IF type = 'numeric' THEN RETURN trim_scale(result::numeric); END IF;
        IF type <> 'timestamptz' THEN RETURN result; END IF;
        PERFORM set_config('TimeZone', 'UTC', true);
        RETURN result::timestamptz;
      EXCEPTION WHEN data_exception THEN RETURN 'rejected';
      END $$]])
  end)

  local function rows(sql, ...)
    return server:query(database, sql, { ... }).rows
  end

  local DATES = { "2024-02-29", "1999-12-31", "0001-01-01", "12345-06-07", "200102-3-4", "1900-02-28", "0012-11-10" }
  local TIMES = { "", " 23:59:59.999999", "T00:00", " 12:30:45.5", " 01:02:03.1234560" }
  local OFFSETS = { "", "Z", " UTC", "+05:30", " -08", "-0330", "+15:59:59" }
  local function time_text() return pick(DATES) .. pick(TIMES) .. pick(OFFSETS) end
  local function from(list) return function() return pick(list) end end
  local integers = from { "0", "-0", " +7 ", "32767", "-32768", "2147483647", "-9223372036854775808", "007" }

  for _, case in ipairs {
    { "int2", integers }, { "int4", integers }, { "int8", integers },
    { "numeric", from { "12.50", "-0.0", ".5", "5.", "1e3", " 1.25E-2 ", "-12345678901234567890.10", "0e5" } },
    { "uuid", from { "123E4567-e89b-12d3-a456-426614174000", "{123e4567e89b12d3a456426614174000}" } },
    { "bool", from { "t", "FALSE", "yes", "0", "on", "off" } },
    { "bpchar", from { "a  ", " ", " é\t " } },
    { "date", from(DATES) }, { "timestamp", time_text }, { "timestamptz", time_text },
  } do
    local type_name, sample = case[1], case[2]
    it("reads " .. type_name .. " as it does under any settings, or not at all", function()
      math.randomseed(5)
      local texts, keys = {}, {}
      for _ = 1, 1500 do
        local text = sample()
        for _ = 1, math.random(0, 2) do
          local at, char = math.random(#text + 1), math.random(22)
          text = text:sub(1, at - 1) .. ("0123456789 -+:.eTZ{}f"):sub(char, char) .. text:sub(at + math.random(0, 1))
        end
        local value = not text:find("[\128-\255]") and read(text, type_name)
        if value then texts[#texts + 1], keys[#keys + 1] = text, key.text(value, type_name) end
      end
      assert.is_true(#texts > 100)
      for i, row in ipairs(rows([[
        SELECT reading(v, $2, 'DMY', 'Asia/Kolkata'), reading(v, $2, 'MDY', 'America/Lima'),
          reading(v, $2, 'YMD', 'UTC')
        FROM unnest($1::text[]) v]], texts, type_name)) do
        assert.same({ keys[i], keys[i], keys[i] }, row, texts[i])
      end
    end)
  end

  it("reads its timestamps, and shows them in a zone as it does", function()
    for _, zone in ipairs {
      "UTC", "Europe/Dublin", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu", "America/Nuuk",
    } do
      for _, row in ipairs(rows([[
        SELECT reading(t::text, 'timestamptz(6)', 'MDY', $1),
          to_char(t AT TIME ZONE $1, 'YYYY MM DD HH24 MI SS US ID DDD')
        FROM (SELECT generate_series(timestamptz '1850-01-01', '3000-01-01', '1234 days 05:06:07.000891')
          UNION ALL SELECT generate_series(timestamptz '2500-03-07', '2500-04-08', '59 minutes')
        ) AS times (t)]], zone)) do
        local at = key.calendar(read(row[1], "timestamptz"), zone)
        assert.equal(row[2], ("%04d %02d %02d %02d %02d %02d %06d %d %03d"):format(at.year, at.month, at.day, at.hour,
          at.minute, at.second, at.microsecond, at.weekday, at.day_of_year), zone)
      end
    end
  end)

  it("knows which keys a typmod leaves unchanged", function()
    local numbers = { "0", "0.05", "0.005", "-9.99", "99.9", "100", "1200", "1250", "123456" }
    local times = { "2024-01-01 00:00:00", "1960-01-01 00:00:00.12", "2500-01-01 00:00:00.123" }
    for declared, texts in pairs {
      ["numeric(4,2)"] = numbers, ["numeric(2,-2)"] = numbers, ["numeric(1,3)"] = numbers, ["numeric(3)"] = numbers,
      ["varchar(2)"] = { "éé", "abc", "ab " }, ["bpchar(2)"] = { "a", "ab  ", "abc" },
      ["timestamp(0)"] = times, ["timestamp(2)"] = times,
    } do
      local type_name = declared:match("%a+")
      rows(("CREATE OR REPLACE VIEW %q AS SELECT NULL::%s AS k"):format(declared, declared))
      local typmod = rows("SELECT atttypmod FROM pg_attribute WHERE attrelid = quote_ident($1)::regclass", declared)
      for _, row in ipairs(rows("SELECT v, reading(v, $2, 'MDY', 'UTC') FROM unnest($1::text[]) v", texts, declared)) do
        local value = read(row[1], type_name)
        assert.equal(value == read(row[2], type_name), canonical.fits(value, type_name, tonumber(typmod[1][1])),
          row[1] .. " in " .. declared)
      end
    end
  end)
end)
