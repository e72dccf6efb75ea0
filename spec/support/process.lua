-- Runs programs for specs, and gives them scratch folders.
local process = {}

local function quote(word)
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

local function command_line(words)
  local quoted = {}
  for i, word in ipairs(words) do quoted[i] = quote(tostring(word)) end
  return table.concat(quoted, " ")
end

function process.write_file(path, text)
  local file = assert(io.open(path, "wb"))
  assert(file:write(text))
  assert(file:close())
  return path
end

function process.read_file(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read("*a")
  file:close()
  return text
end

-- Starts a program. The function returned waits for it, and gives { status, stdout, stderr }.
function process.start(words, input)
  local stdin, stdout, stderr = process.write_file(os.tmpname(), input or ""), os.tmpname(), os.tmpname()
  local shell = assert(io.popen(("%s < %s > %s 2> %s; echo $?"):format(command_line(words), stdin, stdout, stderr)))
  return function()
    local status = tonumber(shell:read("*a"))
    shell:close()
    local outcome = { status = status, stdout = process.read_file(stdout), stderr = process.read_file(stderr) }
    for _, path in ipairs { stdin, stdout, stderr } do os.remove(path) end
    return outcome
  end
end

function process.run(words, input)
  return process.start(words, input)()
end

-- Runs a server's shell command in a folder, until this process dies or calls the function returned. That also removes
-- the folder, and may be called again.
function process.supervise(folder, command, signal)
  local script = "cd %s || exit; %s & server=$!; read -r line; kill -%s $server 2>/dev/null; wait $server 2>/dev/null"
  local pipe = assert(io.popen(script:format(quote(folder), command, signal or "TERM"), "we"))
  return function()
    if io.type(pipe) ~= "file" then return end
    pipe:write("stop\n")
    pipe:close()
    process.remove_folder(folder)
  end
end

function process.make_folder()
  return (assert(process.run({ "mktemp", "-d" }).stdout:match("[^\n]+")))
end

function process.remove_folder(path)
  assert(process.run({ "rm", "-rf", path }).status == 0)
end

return process
