-- `moonshard recover`: ends the prepared transactions that interrupted commits left behind.
local sandbox = require "moonshard.cli.sandbox"

local command = { name = "recover" }

---@param parser table
function command.declare(parser)
  parser:summary("Finish interrupted commits.")
  parser:description("Commits or rolls back what interrupted commits left prepared, and deletes spent decision rows.\n"
    .. "It is safe beside live traffic. It fails if a data source did, or if a transaction is left prepared.")
  parser:epilog("Example:\n   moonshard recover rules.yaml")
  parser:argument("rules", "The rules file.")
end

---@param options { rules: string }
---@return boolean? ok
---@return string? message
function command.run(options)
  local report, message = sandbox.with_engine(options, function(engine) return engine:recover() end)
  if not report then return nil, message end
  print(("committed %d, rolled back %d, pending %d, foreign %d, decision rows deleted %d"):format(
    report.committed, report.rolled_back, report.pending, report.foreign, report.cleaned))
  local lines = {}
  for i, failure in ipairs(report.failures) do lines[i] = failure.message end
  if report.pending > 0 then lines[#lines + 1] = "some transactions are still pending; run this again" end
  if report.foreign > 0 then
    lines[#lines + 1] = "some transactions are foreign, and keep their locks: recover them with the role, release and "
      .. "rules that prepared them (see pg_prepared_xacts)"
  end
  if lines[1] then return nil, table.concat(lines, "\nmoonshard: ") end
  return true
end

return command
