-- Has one server run a statement over rows held from the shards.
local finish = {}

---@class moonshard.FinishInput
---@field held moonshard.Held
---@field names? string[]
---@field indexes? integer[][] the user's indexes, as positions among the held columns
---@field probed? boolean read once for each row of another input

---@param link moonshard.Link
---@param inputs moonshard.FinishInput[]
---@param render fun(queries: moonshard.Piece[][]): moonshard.Request writes the statement, given a query for each input
---@param _options { source: string }
---@return moonshard.Cursor
function finish.run(link, inputs, render, _options)
  local queries = {}
  for i, input in ipairs(inputs) do queries[i] = input.held:select(input.names) end
  return link:run({ render(queries) })[1]
end

return finish
