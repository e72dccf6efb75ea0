-- `type: LUA`: an algorithm whose source stands in the rules file.
local lua_type = {}

-- `source: |` starts on the line below its key, and an alias somewhere else. So search the file for the first words.
local function start_line(text, source, key_line)
  local blank, first = source:match "^(%s*)([^\r\n]*)"
  local number, earlier = 0, nil
  for content in text:gmatch "([^\n]*)\n?" do
    number = number + 1
    if content:find(first, 1, true) then
      local start = number - select(2, blank:gsub("\n", ""))
      if number >= key_line then return number <= key_line + 1 + #blank and start or earlier or key_line end
      earlier = earlier or start
    end
  end
  return earlier or key_line
end

---The source is the body of `new`. It is padded so that Lua's line numbers are the file's.
---@param source string
---@param line integer of the prop
---@param report moonshard.Report
---@return moonshard.Plugin? plugin nil after a problem
function lua_type.plugin(source, line, report)
  local padding = ("\n"):rep(start_line(report.text, source, line) - 1)
  local body, complaint = load("local props, targets, columns = ...; " .. padding .. source, "@" .. report.file, "t")
  if not body then
    local at, message = tostring(complaint):match ":(%d+): (.*)$"
    return report:problem(tonumber(at) or line, "invalid Lua: %s", message or complaint)
  end
  local function new(...)
    local made = body(...)
    if type(made) == "function" then return { exact = made } end
    if type(made) ~= "table" then error("the source must return a function of the key, or a table of functions", 0) end
    return made
  end
  return { kind = "algorithm", name = "LUA", new = new }
end

return lua_type
