-- Plans a DO block that only defines things, and whose objects are not all on one data source.
--
--   DO $$ BEGIN CREATE TYPE mood AS ENUM ('ok'); EXCEPTION WHEN duplicate_object THEN NULL; END $$
--
-- The default source's catalog has the whole logical schema. So the block is tried there and undone, to learn which
-- of its definitions take effect. Those then run as statements of their own: see session/do_block.lua.
local Inspector = require "moonshard.plan.analysis.routines.inspector"
local parse = require "moonshard.ffi.parse"
local plpgsql = require "moonshard.sql.plpgsql"
local quote = require "moonshard.sql.quote"
local references = require "moonshard.sql.references"
local routines = require "moonshard.plan.analysis.routines"
local tree = require "moonshard.sql.tree"

local do_block = {}

---A script whose `texts` are the block's definitions.
---@class moonshard.DoBlockPlan: moonshard.Plan
---@field trial string the block, which also lists the numbers of the definitions that it runs in `SETTING`
---@field named moonshard.TableReference[] the existing tables that they name
---@field handles_more? boolean it may catch an error that only real rows cause, and so the trial would not meet

-- When a handler catches an error, PostgreSQL undoes a setting along with the definitions before it.
do_block.SETTING = "moonshard.definitions"
local NOTE = " IF pg_catalog.set_config('%s', pg_catalog.concat(pg_catalog.current_setting('%s'), ' %d'), true) "
  .. "IS NULL THEN END IF;"

local DEFINES = { CommentStmt = true, CompositeTypeStmt = true, DefineStmt = true, GrantStmt = true, IndexStmt = true,
  RenameStmt = true, ViewStmt = true }

-- CREATE TABLE AS reads rows, and may use the block's variables.
local function is_definition(node)
  local tag = node.tag or ""
  return DEFINES[tag] or tag ~= "CreateTableAsStmt" and (tag:find "^Create" or tag:find "^Alter" or tag:find "^Drop")
end

-- Whatever else the block did would be lost with the trial.
local function only_reads_catalog(context, sql, node)
  if node.tag ~= "SelectStmt" then return false end
  local found, effects = references.of_body("sql", sql), { entries = {} }
  for _, use in ipairs(found.tables) do
    if not ((use.schema or use.name):find "^pg_" or use.schema == "information_schema") then return false end
  end
  Inspector.new(context.rules, context.catalog, effects):body({ label = "the DO block" }, found)
  return not (effects.may_write or effects.runs_user_code or effects.leaves_session_state)
end

local function handles_more(text)
  local tokens, previous, in_handlers = parse.tokens(text), nil, false
  for i = 1, tokens.n do
    local word = text:sub(tokens.start[i] + 1, tokens.stop[i]):lower()
    if in_handlers and (previous == "when" or previous == "or")
      and not (word:find "^duplicate_" or word:find "^undefined_") then
      return true
    end
    in_handlers, previous = in_handlers or previous == "exception" and word == "when", word
  end
end

local function plan_body(context, text)
  local body, pieces, copied = plpgsql.read(text), {}, 0
  local plan = { kind = "script", texts = {}, named = {}, once = true, handles_more = handles_more(text) }
  if body.dynamic then return nil end
  for i, sql in ipairs(body.statements) do
    local node = tree.convert(parse.statement(sql)[1].stmt)
    if is_definition(node) then
      table.insert(plan.texts, sql)
      table.insert(pieces, text:sub(copied + 1, body.stops[i]))
      table.insert(pieces, NOTE:format(do_block.SETTING, do_block.SETTING, #plan.texts))
      copied = body.stops[i]
      for _, use in ipairs(references.of_body("sql", sql).tables) do
        if context.catalog:get(use.schema, use.name) then table.insert(plan.named, use) end
      end
    elseif not only_reads_catalog(context, sql, node) then
      return nil
    end
  end
  plan.trial = "DO " .. quote.string(table.concat(pieces) .. text:sub(copied + 1))
  if not plan.texts[1] then return nil end
  local live = context.catalog --[[@as moonshard.LiveCatalog]]
  live:make_shells()
  return plan
end

---@param context moonshard.Context
---@return moonshard.DoBlockPlan? plan nil for any other statement, and for a block that one source can run as it is
function do_block.plan(context)
  local node, options = context.statement.root, { language = "plpgsql" }
  if node.tag ~= "DoStmt" or not context.catalog.code or references.of_command(node).unknown then return nil end
  for _, option in ipairs(node.args) do options[option.defname] = option.arg.sval end
  if options.language ~= "plpgsql" or pcall(routines.source_of_block, context, node) then return nil end
  return plan_body(context, options.as or "")
end

return do_block
