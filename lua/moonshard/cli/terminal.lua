-- What the commands share for reading users' text and showing it: colour, widths, escapes, files, places of errors.
local tty = require "moonshard.ffi.tty"

local terminal = {}

terminal.is_terminal = tty.is_terminal

local STYLES = { bold = 1, dim = 2, red = 31, green = 32, yellow = 33, cyan = 36 }
local STYLE_CODE = "\27%[%d*m"
local SEQUENCE = "[\128-\255][\128-\191]*"
local BOM = "\239\187\191"
local EXCERPT_BYTES = 60

---@param file? file* standard output by default
---@return boolean
function terminal.has_colour(file)
  return (os.getenv("NO_COLOR") or "") == "" and os.getenv("TERM") ~= "dumb" and tty.is_terminal(file or io.stdout)
end

---@param style "bold"|"dim"|"red"|"green"|"yellow"|"cyan"
---@param text string
---@param file? file* where it will be written; standard output by default
---@return string
function terminal.paint(style, text, file)
  return terminal.has_colour(file) and ("\27[%dm%s\27[0m"):format(STYLES[style], text) or text
end

local LEAST_CODE = { math.huge, 0x80, 0x800, 0x10000 }

---@return integer? code nil unless the bytes are one valid character
local function decode(bytes)
  local lead, length = bytes:byte(), #bytes
  if length ~= (lead >= 0xF0 and 4 or lead >= 0xE0 and 3 or lead >= 0xC0 and 2) or lead > 0xF4 then return nil end
  local code = lead % 2 ^ (7 - length)
  for i = 2, length do code = code * 64 + bytes:byte(i) % 64 end
  if code < LEAST_CODE[length] or code > 0x10FFFF or (code >= 0xD800 and code <= 0xDFFF) then return nil end
  return code
end

local NAMED = { ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }

local function escape_byte(byte)
  return NAMED[byte] or ("\\x%02X"):format(byte:byte())
end

-- C1 controls, line separators, and the marks that reverse the direction of text.
local function escape_sequence(bytes)
  local code = decode(bytes)
  if not code then return (bytes:gsub(".", escape_byte)) end
  if code < 0xA0 or (code >= 0x2028 and code <= 0x202E) or (code >= 0x2066 and code <= 0x2069) then
    return ("\\u%04X"):format(code)
  end
end

---Writes control characters and invalid bytes as escapes, so that a terminal shows them and does not obey them.
---@param text string
---@return string
function terminal.safe(text)
  return (text:gsub("%c", escape_byte):gsub(SEQUENCE, escape_sequence))
end

---As `safe`, but keeps line breaks and tabs.
---@param text string
---@return string
function terminal.safe_lines(text)
  return (text:gsub("\r\n", "\n"):gsub("[^\n\t]+", terminal.safe))
end

---@param text string one line, which may be painted
---@return integer columns
function terminal.width(text)
  text = text:gsub(STYLE_CODE, "")
  local width = #text
  for bytes in text:gmatch(SEQUENCE) do
    local code = decode(bytes)
    if code then width = width - #bytes + tty.width(code) end
  end
  return width
end

---@param text string
---@param width integer
---@param to_right? boolean
---@return string
function terminal.pad(text, width, to_right)
  local space = (" "):rep(width - terminal.width(text))
  return to_right and space .. text or text .. space
end

---Aligns cells, which must already be safe, two spaces apart.
---@param rows string[][]
---@param to_right? table<integer, boolean> by column
---@return string[] lines
function terminal.columns(rows, to_right)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for i, cell in ipairs(row) do widths[i] = math.max(widths[i] or 0, terminal.width(cell)) end
  end
  for number, row in ipairs(rows) do
    local cells = {}
    for i, cell in ipairs(row) do cells[i] = terminal.pad(cell, widths[i], to_right and to_right[i]) end
    lines[number] = table.concat(cells, "  "):match "^.*[^ ]" or ""
  end
  return lines
end

---@param count integer
---@param noun string
---@return string text such as "1 row" or "2 rows"
function terminal.count(count, noun)
  return ("%d %s%s"):format(count, noun, count == 1 and "" or "s")
end

---Reads a whole file, less its byte order mark. Line ends stay, since a CRLF inside an SQL string is data.
---@param path string or "-" for standard input
---@return string? text
---@return string? message
function terminal.read(path)
  ---@type file*?, string?
  local file, problem = io.stdin, nil
  if path ~= "-" then file, problem = io.open(path, "rb") end
  if not file then return nil, "cannot read " .. problem end
  local text, failure = file:read "*a"
  if path ~= "-" then file:close() end
  if not text then return nil, ("cannot read %s: %s"):format(path, failure) end
  if text:find "^\255\254" or text:find "^\254\255" then return nil, path .. " is UTF-16; save it as UTF-8" end
  return text:sub(1, #BOM) == BOM and text:sub(#BOM + 1) or text
end

---@param text string
---@return fun(): string? next_line without its LF or CRLF
function terminal.lines(text)
  local ended = (text == "" or text:sub(-1) == "\n") and text or text .. "\n"
  return ended:gsub("\r\n", "\n"):gmatch "([^\n]*)\n"
end

---@param text string
---@return string start with "..." for the rest of a long text
function terminal.shorten(text)
  if #text <= EXCERPT_BYTES then return text end
  return text:sub(1, EXCERPT_BYTES):gsub("[\192-\255][\128-\191]*$", "") .. "..."
end

local function shown(text)
  return terminal.safe((text:gsub("\t", " ")))
end

---Shows the line of an error, with a caret under its place.
---@param text string the statement
---@param position integer an error's: 1-based, in characters
---@param first_line? integer the number of the text's first line
---@return string excerpt two lines
---@return integer line
function terminal.point_at(text, position, first_line)
  local offset, line, start = #text + 1, first_line or 1, 1
  for at in text:gmatch "()[^\128-\191]" do
    position = position - 1
    if position == 0 then
      offset = at --[[@as integer]]
      break
    end
  end
  -- An error at the end of the input belongs to the last line that holds anything.
  if offset > #text then offset = #(text:match "^.*%S" or "") + 1 end
  for after in text:sub(1, offset - 1):gmatch "\n()" do line, start = line + 1, after --[[@as integer]] end
  local before, rest = text:sub(start, offset - 1), text:match("^[^\r\n]*", offset)
  if #before > EXCERPT_BYTES then before = "..." .. before:sub(-EXCERPT_BYTES):gsub("^[\128-\191]+", "") end
  local head = ("LINE %d: %s"):format(line, shown(before))
  return ("%s%s\n%s^"):format(head, shown(terminal.shorten(rest)), (" "):rep(terminal.width(head))), line
end

---@param failure { message: string, sqlstate?: string, position?: integer, detail?: string, hint?: string }
---@param sql? string the text that its position counts in
---@param first_line? integer
---@return string
function terminal.failure(failure, sql, first_line)
  local lines = { failure.message .. (failure.sqlstate and (" (SQLSTATE %s)"):format(failure.sqlstate) or "") }
  if sql and failure.position then lines[2] = terminal.point_at(sql, failure.position, first_line) end
  if failure.detail then lines[#lines + 1] = "DETAIL: " .. failure.detail end
  if failure.hint then lines[#lines + 1] = "HINT: " .. failure.hint end
  return terminal.safe_lines(table.concat(lines, "\n"))
end

---Writes a message to standard error, after what standard output holds.
---@param message string
function terminal.say(message)
  io.stdout:flush()
  io.stderr:write(terminal.safe_lines(message), "\n")
end

return terminal
