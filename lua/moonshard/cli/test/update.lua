-- Writes what was planned into a YAML test file, touching only the lines of the expectations that changed.
local errors = require "moonshard.util.errors"
local files = require "moonshard.cli.test.files"
local null = require "moonshard.util.null"
local terminal = require "moonshard.cli.terminal"

local update = {}

local EXPECTATIONS = { "nodes", "tier", "units", "error" }
local NULLS = { null = true, Null = true, NULL = true }
local BOM = "\239\187\191"

local function quoted(text)
  return '"' .. terminal.safe((text:gsub('["\\]', "\\%0"))) .. '"'
end

local function scalar(text)
  local is_plain = text:find "^%w" and not (text:find ": " or text:find " #" or text:find "[: ]$" or NULLS[text])
  return is_plain and terminal.safe(text) == text and text or quoted(text)
end

local function flow_list(texts)
  local items = {}
  for i, text in ipairs(texts) do
    items[i] = text == null and "null" or text:find "^[%w_][%w_.]*$" and not NULLS[text] and text or quoted(text)
  end
  return "[" .. table.concat(items, ", ") .. "]"
end

local function lines_for(key, observed)
  if key == "nodes" then return { "nodes: " .. flow_list(observed.nodes) } end
  if key ~= "units" then return { key .. ": " .. scalar(observed[key]) } end
  local lines = { observed.units[1] and "units:" or "units: []" }
  for _, unit in ipairs(observed.units) do
    lines[#lines + 1] = "- source: " .. scalar(unit.source)
    lines[#lines + 1] = "  sql: " .. scalar(unit.sql)
    lines[#lines + 1] = unit.params[1] and "  params: " .. flow_list(unit.params) or nil
  end
  return lines
end

---@param case moonshard.RuleTest
---@param observed moonshard.Observed
---@param faults moonshard.TestFault[]
---@return table<string, boolean>? changes by key: true to write it, false to remove it
function update.changes(case, observed, faults)
  local changes = {}
  for _, fault in ipairs(faults) do changes[fault.key] = true end
  for _, key in ipairs(EXPECTATIONS) do
    if case[key] and not observed[key] then changes[key] = false end
  end
  if not (observed.error or case.nodes or case.tier or case.units) then changes.nodes, changes.units = true, true end
  return next(changes) and changes or nil
end

-- Comments that are not indented beyond the key, and end the entry, belong to what follows.
local function last_line_of(lines, first, indent)
  local last = first
  for number = first + 1, #lines do
    local margin, rest = lines[number]:match "^( *)(.*)"
    local is_inside = #margin > indent or #margin == indent and (rest .. " "):find "^%- "
    if is_inside and rest:find "%S" then
      last = number
    elseif rest:find "^[^#%s]" then
      break
    end
  end
  return last
end

local function blank(text)
  return ("_"):rep(#text)
end

local function trailing_comment(line)
  local masked = line:gsub("\\.", "__"):gsub('%b""', blank):gsub("%b''", blank)
  local at = masked:find "%s+#"
  return at and line:sub(at)
end

-- Gives each line of an entry its replacement. Comments inside it move above it.
local function replace(lines, edits, first, indent, new)
  local margin, kept = (" "):rep(indent), {}
  for number = first + 1, last_line_of(lines, first, indent) do
    local comment = lines[number]:match "^%s*(#.*)" or (trailing_comment(lines[number]) or ""):match "#.*"
    kept[#kept + 1], edits[number] = comment and margin .. comment, {}
  end
  local head, comment = lines[first]:sub(1, indent), trailing_comment(lines[first])
  for i, line in ipairs(new) do kept[#kept + 1] = i == 1 and head .. line .. (comment or "") or margin .. line end
  if not new[1] and (comment or head:find "%S") then kept[#kept + 1] = (head .. (comment or "")):gsub("%s+$", "") end
  edits[first] = kept
end

local function indent_of(lines, case, key)
  local number = case.lines[key]
  local head = number >= case.line and lines[number]:match("^([ -]*)" .. key .. " *:")
  return head and #head
end

---@return boolean done false for a test in flow style, or whose keys come from an anchor
local function edit(lines, edits, additions, change)
  local case, last_key = change.case, "sql"
  for key, number in pairs(case.lines) do
    if change.changes[key] ~= nil and not indent_of(lines, case, key) then return false end
    if number > case.lines[last_key] then last_key = key end
  end
  local indent = indent_of(lines, case, last_key)
  if not indent then return false end
  local added = {}
  for _, key in ipairs(EXPECTATIONS) do
    local new = change.changes[key] and lines_for(key, change.observed) or {}
    if change.changes[key] ~= nil and case.lines[key] then
      replace(lines, edits, case.lines[key], indent, new)
    else
      for _, line in ipairs(new) do added[#added + 1] = (" "):rep(indent) .. line end
    end
  end
  additions[last_line_of(lines, case.lines[last_key], indent)] = added
  return true
end

-- Written in place, which keeps the file's owner, mode and links.
local function overwrite(path, text)
  local old = io.open(path, "rb")
  local has_bom = old and old:read(#BOM) == BOM
  if old then old:close() end
  local file, problem = io.open(path, "wb")
  local done
  if file then
    done, problem = file:write(has_bom and BOM or "", text)
    if done then done, problem = file:close() end
  end
  if not done then errors.raise("system", "cannot update %s: %s", path, problem) end
end

---Sets `done` on each change that it has made.
---@param file moonshard.TestFile
---@param changes { case: moonshard.RuleTest, observed: moonshard.Observed, changes: table, done?: boolean }[]
function update.apply(file, changes)
  local lines, edits, additions, written = {}, {}, {}, {}
  for line in terminal.lines(file.text) do lines[#lines + 1] = line end
  for _, change in ipairs(changes) do change.done = edit(lines, edits, additions, change) end
  if not next(additions) then return end
  for number, line in ipairs(lines) do
    for _, each in ipairs(edits[number] or { line }) do written[#written + 1] = each end
    for _, each in ipairs(additions[number] or {}) do written[#written + 1] = each end
  end
  local ending = file.text:match "\r?\n" or "\n"
  local text = table.concat(written, ending) .. ending
  if not pcall(files.parse, text, file.path) then
    errors.raise("bad_rules", "%s is unchanged: an update would break it, as by removing an anchor", file.path)
  end
  overwrite(file.path, text)
end

return update
