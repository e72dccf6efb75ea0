-- The plan of a resharding, which planner.lua makes, and what its steps ask of it.
local cipher = require "moonshard.ffi.cipher"
local collections = require "moonshard.util.collections"
local quote = require "moonshard.sql.quote"

local plan = {}

---A physical table: a node or a shell.
---@class moonshard.ReshardPlace
---@field source string
---@field schema string
---@field name string
---@field sql string its schema and name
---@field node? moonshard.DataNode nil for a shell
---@field is_old boolean it exists before the switch
---@field is_new boolean a table of this name exists after the switch
---@field is_staged boolean that table is built afresh, in the staging schema
---@field staging string the name of that schema
---@field staged_sql string
---@field estimate number of the rows that it has now

---@class moonshard.ReshardMove: moonshard.TableName
---@field old moonshard.Table
---@field new moonshard.Table
---@field places moonshard.ReshardPlace[]
---@field place_of table<moonshard.DataNode, moonshard.ReshardPlace> for the nodes of both rules, except later tables
---that neither exist nor are to be made
---@field place_at fun(source: string, name: string): moonshard.ReshardPlace adds it to `places`, if it is missing
---@field schema_on fun(source: string): string
---@field is_read? boolean its rows may move, or place a child's. Otherwise only its shell and sequences move.
---@field origins moonshard.ReshardPlace[] those that together have each row once, if it is read
---@field model moonshard.ReshardPlace the one that `definition` was read from
---@field definition moonshard.ReshardDefinition
---@field old_holder moonshard.ReshardPlace the table whose sequences number the rows
---@field new_holder moonshard.ReshardPlace
---@field holder_definition moonshard.ReshardDefinition of the old one
---@field rotation? moonshard.Rotation if its rows are encrypted anew
---@field parent? moonshard.ReshardMove that of the table whose rows say where this one's go
---@field parent_link? moonshard.ParentLink to that table, in the spelling that exists
---@field placed_as? string of a child whose source is computed: the type of the key at the top of its parents
---@field children moonshard.ReshardMove[] the reverse
---@field partition_of? moonshard.ReshardMove
---@field merged_into? moonshard.ReshardMove of a partition: the table that is to be sharded, and takes its rows

---@class moonshard.ReshardJob
---@field rules moonshard.Rules the new ones
---@field old moonshard.Rules
---@field pools moonshard.Pools
---@field options moonshard.ReshardOptions
---@field readers table<string, moonshard.ReshardConnection> by data source
---@field writers table<string, moonshard.ReshardConnection>
---@field shared? table<string, moonshard.DumpEntry[]> the shared objects of each data source that has been read
---@field relations table<string, moonshard.ReshardRelations> by data source, as they were when the plan was made
---@field moves_unlisted boolean the tables in no rule get another data source, or there is another default one
---@field moves moonshard.ReshardMove[] parents before their children, and tables before their partitions
---@field objects table<string|integer, moonshard.ReshardObject> in order, and as `objects.at` finds them

---@param ... string
---@return string suffix 12 hex digits, for the name of a schema or table of ours
function plan.digest(...)
  return cipher.to_hex(assert(cipher.digest("SHA256", table.concat({ ... }, "\0"))):sub(1, 6))
end

---Two data sources may share a database, so each has its own schemas.
---@param purpose "new"|"old"|"log"
---@param source string
---@return string prefix of their names
function plan.prefix(purpose, source)
  return ("moonshard_%s_%s"):format(purpose, plan.digest(source))
end

---@param place moonshard.ReshardPlace
---@return boolean retired the switch moves it out of the way
function plan.is_retired(place)
  return place.is_old and (place.is_staged or not place.is_new)
end

---@param move moonshard.ReshardMove
---@return moonshard.ReshardPlace[] nodes those that are built afresh
function plan.targets(move)
  return collections.filter(move.places, function(place) return place.is_staged and place.node end)
end

---@param move moonshard.ReshardMove
---@param nodes? moonshard.DataNode[] of its old or its new rule
---@return moonshard.ReshardPlace[]
function plan.places_of(move, nodes)
  local places = {}
  for _, node in ipairs(nodes or {}) do places[#places + 1] = move.place_of[node] end
  return places
end

---@param move moonshard.ReshardMove
---@return moonshard.ReshardMove root the one whose strategies place its rows: itself, or the top of its parents
function plan.root_of(move)
  return move.parent and plan.root_of(move.parent) or move
end

---@param place { source: string, name: string }
---@return string
function plan.title(place)
  return place.source .. "." .. place.name
end

---@param job moonshard.ReshardJob
---@return fun(source: string, schema: string, name: string): moonshard.ReshardPlace?, moonshard.ReshardMove? find
---gives what the plan knows of a table that exists
function plan.finder(job)
  local found = {}
  for _, move in ipairs(job.moves) do
    for _, place in ipairs(move.places) do
      if place.is_old then found[place.source .. "." .. place.sql] = { place, move } end
    end
  end
  return function(source, schema, name)
    local pair = found[source .. "." .. quote.qualified(schema, name)] or {}
    return pair[1], pair[2]
  end
end

return plan
