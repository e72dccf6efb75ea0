-- `moonshard id decode`: takes snowflake ids apart.
local terminal = require "moonshard.cli.terminal"

local command = { name = "id" }

local WORKERS, SEQUENCES = 1024, 4096
local EXAMPLES = [[
Examples:
   moonshard id decode 1058000000000004101
   moonshard id decode --epoch 1477929600000 - < ids.txt]]

local function milliseconds(text)
  if text:find "^%d+$" and #text <= 14 then return tonumber(text) end
  return nil, ("--epoch takes milliseconds since 1970, not '%s'"):format(text)
end

---@param parser table
function command.declare(parser)
  parser:summary("Decode snowflake ids."):description("Works on the ids that SNOWFLAKE makes."):epilog(EXAMPLES)
  local decode = parser:command("decode", "Shows each id's time, worker and sequence."):epilog(EXAMPLES)
  decode.error = parser.error
  decode:argument("id", "An id, or - to read them from standard input."):args("+")
  decode:option("--epoch", "The generator's epoch, if it is not the default."):argname("<ms>"):convert(milliseconds)
end

local function decode(text, epoch)
  local id = text:find "^%d+$" and require("moonshard.key.integer").read(text)
  if not id then return nil end
  id = 0LL + id
  local time = tonumber(id / (WORKERS * SEQUENCES)) + epoch
  return {
    text, ("%s.%03d UTC"):format(os.date("!%Y-%m-%d %H:%M:%S", math.floor(time / 1000)), time % 1000),
    ("%d"):format(id / SEQUENCES % WORKERS), ("%d"):format(id % SEQUENCES),
  }
end

---@param options { id: string[], epoch: number? }
---@return boolean? ok
---@return string? message
function command.run(options)
  local epoch = options.epoch or require("moonshard.plugins.keys.snowflake").props.epoch.default
  local rows = { { "id", "time", "worker", "sequence" } }
  for _, argument in ipairs(options.id) do
    local text, problem = argument --[[@as string?]], nil
    if argument == "-" then text, problem = terminal.read "-" end
    if not text then return nil, problem end
    for word in text:gmatch "%S+" do
      local row = decode(word, epoch)
      if not row then return nil, ("'%s' is not a snowflake id: a whole number below 2^63"):format(word) end
      rows[#rows + 1] = row
    end
  end
  print(table.concat(terminal.columns(rows, { [3] = true, [4] = true }), "\n"))
  return true
end

return command
