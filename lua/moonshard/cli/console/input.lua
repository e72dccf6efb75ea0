-- Where the prompts' lines come from: a line editor on a terminal, and otherwise plain standard input.
local editor = require "moonshard.standalone.editor"
local interrupt = require "moonshard.standalone.interrupt"
local terminal = require "moonshard.cli.terminal"

---@class moonshard.Input
---@field is_interactive boolean
---@field line integer how many have been read
---@field private history? string the file
---@field private language? string
local Input = {}
Input.__index = Input

local BOM, LISTING_WIDTH = "^\239\187\191", 78

---@return moonshard.Input
function Input.new()
  local has_screen = terminal.is_terminal(io.stdout) or terminal.is_terminal(io.stderr)
  local is_interactive = has_screen and terminal.is_terminal(io.stdin)
  return setmetatable({ is_interactive = is_interactive, line = 0 }, Input)
end

local function history_file(language)
  local given, home = os.getenv "MOONSHARD_HISTORY", os.getenv "HOME"
  local path = given or home and home .. "/.moonshard_history"
  if not path or path == "" or path == "/dev/null" then return nil end
  return language == "lua" and path .. "_lua" or path
end

---Changes to a language's history.
---@param language "sql"|"lua"
function Input:use(language)
  if not self.is_interactive or self.language == language then return end
  self.language, self.history = language, history_file(language)
  interrupt.catch()
  editor.open(self.history)
end

local function listing(names)
  local width, rows = 0, {}
  for _, name in ipairs(names) do width = math.max(width, terminal.width(name) + 2) end
  local per_row = math.max(1, math.floor(LISTING_WIDTH / width))
  for i, name in ipairs(names) do
    if (i - 1) % per_row == 0 then rows[#rows + 1] = {} end
    table.insert(rows[#rows], terminal.safe(name))
  end
  return table.concat(terminal.columns(rows), "\n")
end

---@return string? addition
---@return string? listing
local function complete(word, candidates, suffix)
  local matches, seen = {}, {}
  for _, name in ipairs(candidates) do
    if not seen[name] and name:sub(1, #word):lower() == word:lower() then matches[#matches + 1] = name end
    seen[name] = true
  end
  if #matches <= 1 then return matches[1] and matches[1]:sub(#word + 1) .. suffix end
  table.sort(matches)
  local shared = matches[1]:sub(#word + 1)
  for _, name in ipairs(matches) do
    while name:sub(#word + 1, #word + #shared) ~= shared do shared = shared:gsub("[^\128-\191][\128-\191]*$", "") end
  end
  if shared ~= "" then return shared end
  return nil, listing(matches)
end

---@param prompt string
---@param suggest fun(before: string): string, string[], string the word at the cursor, what it may be, and what follows
---@return string? line with its line break
---@return boolean? interrupted if there is no line: Ctrl-C, and not the end of the input
function Input:read(prompt, suggest)
  local line, interrupted
  if self.is_interactive then
    io.stdout:flush()
    interrupt.clear()
    line, interrupted = editor.read(prompt, function(before)
      if not before:find "%S" then return "  " end
      return complete(suggest(before))
    end)
  else
    line = io.stdin:read "*L"
  end
  if not line then return nil, interrupted end
  self.line = self.line + 1
  return self.line == 1 and line:gsub(BOM, "") or line
end

---Adds to the history, unless the text starts with a space.
---@param text string
---@param is_secret? boolean it can be recalled until the program ends, but is not written to the file
function Input:remember(text, is_secret)
  if not self.is_interactive or text:find "^ " or not text:find "%S" then return end
  local saved, problem = editor.remember(text:match "^.*%S", not is_secret and self.history or nil)
  if saved then return end
  self.history = nil
  terminal.say("the history is not being saved: " .. problem)
end

return Input
