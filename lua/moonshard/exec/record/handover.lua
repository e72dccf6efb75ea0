-- Records rules that give keys another place, while hosts with the old rules may be running.
-- The new record first carries the old one in `replaces`. That stops the old hosts at their next look, and holds back
-- other hosts with the new rules. After a crash, the next host with the new rules finishes the work.
local compare = require "moonshard.exec.record.compare"
local quote = require "moonshard.sql.quote"
local trust = require "moonshard.exec.trust"

local handover = {}

-- The lock is granted once every transaction that has written to these tables has ended.
local function wait_for_writers(control, share)
  local names = {}
  for name, relation in pairs(share.relations) do
    names[#names + 1] = relation.kind:find "[rp]" and quote.name(share.schema) .. "." .. quote.name(name) or nil
  end
  if not names[1] then return end
  table.sort(names)
  control:batch { { "SET LOCAL lock_timeout TO '3s'" },
    { ("LOCK %s IN SHARE MODE"):format(table.concat(names, ", ")) } }
end

local function verify_when_quiet(comparisons, host, verify)
  trust.wait_out(host)
  for _, comparison in ipairs(comparisons) do
    for _, share in ipairs(comparison.shares) do comparison.visit(share.source, wait_for_writers, share) end
  end
  verify()
end

local function announce(comparison)
  for share, record in pairs(comparison.current) do
    record.replaces = share.record and (share.record.replaces or share.record)
  end
  return compare.record(comparison)
end

---Stops the hosts that have the old rules. The caller then records the new ones with `compare.record`.
---@param comparisons moonshard.Comparison[] after `describe`, with a share of every source
---@param host moonshard.Host
---@param verify fun() raises if the new rules would miss a row; the old records are then put back
---@return boolean done false if someone else wrote a record first
function handover.prepare(comparisons, host, verify)
  for _, comparison in ipairs(comparisons) do
    if not announce(comparison) then return false end
  end
  local ok, failure = pcall(verify_when_quiet, comparisons, host, verify)
  for _, comparison in ipairs(comparisons) do
    if not ok then compare.restore(comparison) end
    for share, record in pairs(comparison.current or {}) do
      -- The share must go on showing what is stored.
      local final = {}
      for field, value in pairs(record) do final[field] = field ~= "replaces" and value or nil end
      comparison.current[share] = final
    end
  end
  if not ok then error(failure, 0) end
  return true
end

return handover
