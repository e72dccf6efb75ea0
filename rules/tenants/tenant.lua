-- Confines every statement to `session.vars.tenant`. A table that is not listed as shared must have the tenant column.
local key = require "moonshard.key"
local plugin = require "moonshard.plugin"

-- Through `moonshard serve`, the user tenant_7 is tenant 7. Any other user needs `vars: {tenant: 7}` in the rules.
local function known_tenant(call)
  return call.vars.tenant or call.vars.user and call.vars.user:match "^tenant_(%d+)$"
end

local function tenant_of(call)
  return known_tenant(call) or plugin.refuse "the session has no tenant: set session.vars.tenant"
end

local function check_written(ctx, query, column)
  local written = ctx:assigned(query, column)
  if written == false then plugin.refuse("%s must be given as a literal or a parameter", column) end
  if not written then return end
  ctx:check(function(call)
    local tenant = key.text(tenant_of(call) --[[@as moonshard.Key]])
    for _, value in ipairs(written(call)) do
      if value ~= tenant then plugin.refuse("a row's %s must be the session's tenant", column) end
    end
  end)
end

-- The catalogs that psql and drivers read for definitions. Others, such as pg_stats and pg_stat_activity, show the
-- values and statements of all tenants.
local DEFINITIONS, NAMES = {}, [[am attrdef attribute auth_members class collation constraint database depend
  description enum extension index indexes inherits language namespace opclass partitioned_table policy proc
  publication publication_namespace publication_rel range rewrite roles sequence settings statistic_ext tables
  tablespace trigger type views]]
for name in NAMES:gmatch "%S+" do DEFINITIONS["pg_" .. name] = true end

local function schema_of(item)
  return item.relation and item.relation.schema or item.node.schemaname
end

-- TRUNCATE, ALTER and the like would reach the rows of all tenants.
local function forbid_tenant(call)
  if known_tenant(call) then plugin.refuse "a tenant's session can change only its own rows" end
end

local function forbid_catalog(call)
  if known_tenant(call) then plugin.refuse "a tenant's session can only read definitions from the catalog" end
end

local function new(props)
  local is_shared = {}
  for name in props.shared:gmatch "[^,%s]+" do is_shared[name] = true end

  local function decorate(ctx)
    for _, item in ipairs(ctx.statement.tables) do
      local schema, name = schema_of(item), item.table.name
      if schema == "pg_catalog" or schema == "information_schema" then
        local is_definition = schema == "information_schema" or DEFINITIONS[name]
        if not is_definition or item == item.query.target then ctx:check(forbid_catalog) end
      elseif not is_shared[name] then
        ctx:restrict(item, ctx:column(item, props.column), " = ", ctx:hole(tenant_of))
        if item == item.query.target then check_written(ctx, item.query, props.column) end
      elseif item == item.query.target then
        ctx:check(forbid_tenant)
      end
    end
  end

  return { decorate = decorate, decorate_definition = function(ctx) ctx:check(forbid_tenant) end }
end

return {
  kind = "decorator",
  name = "tenant",
  props = { column = { type = "string", default = "tenant_id" }, shared = { type = "string", default = "" } },
  new = new,
}
