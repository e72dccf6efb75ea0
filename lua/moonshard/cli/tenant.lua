-- `moonshard tenant`: moves a tenant that a directory places, or removes its entry.
local sandbox = require "moonshard.cli.sandbox"

local command = { name = "tenant" }

---@param parser table
function command.declare(parser)
  parser:summary("Move or remove a tenant of a directory.")
  parser:description("Moves a tenant's rows and changes its entry in the directory, in one transaction.\n"
    .. "It is safe beside live traffic. Writes to the tenant's tables wait meanwhile.")
  parser:epilog("Examples:\n   moonshard tenant rules.yaml tenant acme --to dedicated\n"
    .. "   moonshard tenant rules.yaml tenant acme --remove")
  parser:argument("rules", "The rules file.")
  parser:argument("directory", "The directory's table.")
  parser:argument("key", "The tenant's key.")
  parser:mutex(parser:option("--to", "The entry's new value, such as a data source."):argname("<target>"),
    parser:flag("--remove", "Remove the entry of a tenant that has no rows."))
  parser:option("--wait", "How long to wait for open transactions. (default: 60)")
    :argname("<seconds>"):convert(tonumber)
end

---@param options { rules: string, directory: string, key: string, to?: string, remove?: boolean, wait?: number }
---@return boolean? ok
---@return string? message
function command.run(options)
  if not (options.to or options.remove) then return nil, "give --to TARGET or --remove" end
  local done, message = sandbox.with_engine(options, function(engine)
    if options.remove then return engine:remove_tenant(options.directory, options.key, { wait = options.wait }) end
    return engine:move_tenant(options.directory, options.key, options.to, { wait = options.wait })
  end)
  if not done then return nil, message end
  print(options.remove and "removed the entry" or ("rows moved: %d"):format(done))
  return true
end

return command
