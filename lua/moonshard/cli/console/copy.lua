-- The shell's `\copy`, as psql has it: COPY to or from a file on this machine, with a progress bar.
local copy_progress = require "moonshard.cli.copy_progress"
local errors = require "moonshard.util.errors"
local interrupt = require "moonshard.standalone.interrupt"
local script = require "moonshard.ffi.script"
local terminal = require "moonshard.cli.terminal"

local copy = {}

local USAGE = "expected \\copy TABLE from|to FILE [OPTIONS], or \\copy (QUERY) to FILE [OPTIONS]"
local CHUNK_BYTES = 2 ^ 16
local IS_STANDARD_STREAM = { stdin = true, stdout = true, pstdin = true, pstdout = true }

---@class moonshard.ShellCopy
---@field sql string
---@field is_from boolean
---@field path? string nil for the shell's own input or output

---@return string? name
---@return string rest
---@return boolean? is_quoted
local function read_file_name(text)
  if not text:find "^'" then return text:match "^(%S+)%s*(.*)" end
  local at = 1
  while text:find("^'[^']*'", at) do at = text:match("^'[^']*'()", at) end
  return at > 3 and text:sub(2, at - 2):gsub("''", "'") or nil, text:match("^%s*(.*)", at), true
end

---@param argument string such as `t (a, b) from 'my file.csv' csv header`
---@return moonshard.ShellCopy
function copy.parse(argument)
  for start, word, after in argument:lower():gmatch '%f[^%s)"]()(%a+)()%f[%s\']' do
    local subject = argument:sub(1, start - 1)
    -- The word may also stand inside a query or a quoted name.
    if (word == "from" or word == "to") and script.next(subject, 1).ending == "" then
      local name, options, is_quoted = read_file_name(argument:match("^%s*(.*)", after))
      if not name then break end
      local keyword = not is_quoted and name:lower()
      if keyword == "program" then errors.refuse "\\copy runs no program: use a pipe with `moonshard run`" end
      return {
        sql = ("COPY %s%s %s"):format(subject, word == "from" and "FROM STDIN" or "TO STDOUT", options),
        is_from = word == "from",
        path = not IS_STANDARD_STREAM[keyword] and name:gsub("^~%f[/]", { ["~"] = os.getenv "HOME" }) or nil,
      }
    end
  end
  error(errors.new(errors.sqlstate.syntax, USAGE), 0)
end

local function checked(verb, answer, problem)
  if not answer and problem then errors.raise("system", "cannot %s: %s", verb, problem) end
  return answer
end

local function from_file(session, request, open)
  local file = copy_progress.reading(open "rb", request.path)
  local ok, outcome = session:try_copy_from(request.sql, function()
    if interrupt.pressed() then return nil, "canceled by the user" end
    local chunk, problem = file:read(CHUNK_BYTES)
    return chunk, problem and ("cannot read %s: %s"):format(request.path, problem)
  end)
  file.bar:clear()
  return ok, outcome
end

local function from_input(session, request, input)
  local is_over = false
  local function next_line()
    if is_over then return nil end
    local line, interrupted = input:read(">> ", function() return "", {}, "" end)
    is_over = not line or line:find "^\\%.\r?\n?$" ~= nil
    if is_over then return nil, interrupted and "canceled by the user" or nil end
    return line
  end
  local ok, outcome = session:try_copy_from(request.sql, next_line, function()
    if input.is_interactive then terminal.say "Enter the rows, and then \\. on a line by itself." end
  end)
  -- After a failure, the rest of a script's rows must not be taken for SQL.
  repeat until input.is_interactive or not next_line()
  return ok, outcome
end

local function copy_to(session, ...)
  local done, message, sqlstate = session:copy_to(...)
  return done ~= nil, done or { message = message, sqlstate = sqlstate }
end

local function to_file(session, request, open)
  -- The file is emptied only once the statement has begun, so that a mistyped one does not cost its contents.
  local file = open "ab"
  local bar = copy_progress.writing(file, request.path)
  local ok, outcome = copy_to(session, request.sql, function(chunk)
    if interrupt.pressed() then errors.raise("timeout", "canceling statement due to user request") end
    checked("write " .. request.path, file:write(chunk))
    bar:advance(#chunk)
  end, function() open "wb" end)
  bar:clear()
  if ok then checked("write " .. request.path, file:flush()) end
  return ok, outcome
end

local function transfer(shell, request, open)
  local session = shell.session
  if request.path then return (request.is_from and from_file or to_file)(session, request, open) end
  if request.is_from then return from_input(session, request, shell.input) end
  local function show(rows) io.stdout:write(terminal.safe_lines(rows)) end
  return copy_to(session, request.sql, terminal.is_terminal(io.stdout) and show or io.stdout)
end

---@param shell moonshard.Shell
---@param argument string
function copy.run(shell, argument)
  local request, files = copy.parse(argument), {}
  if not shell:has_database() then errors.raise("wrong_state", "\\copy needs a database: try \\connect") end
  local function open(mode)
    files[#files + 1] = checked("open the file", io.open(assert(request.path), mode))
    return files[#files]
  end
  local ran, ok, outcome =
    shell:interruptibly(interrupt.cancelling, shell.session, pcall, transfer, shell, request, open)
  for _, file in ipairs(files) do file:close() end
  if not ran then error(ok, 0) end
  if not ok and type(outcome) ~= "table" then error(outcome, 0) end
  if not ok then error(errors.new(outcome.sqlstate, terminal.failure(outcome)), 0) end
  local tag = ("COPY %d"):format(outcome.affected_rows)
  if shell.format == "table" and (request.path or request.is_from) then print(tag) else terminal.say(tag) end
end

return copy
