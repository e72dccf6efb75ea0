-- Reads the README and docs/: their code blocks, links and headings.
local lfs = require "lfs"
local process = require "spec.support.process"

local manual = {}

function manual.page(path)
  local page, block, number = { path = path, blocks = {}, links = {}, anchors = {} }, nil, 0
  for line in process.read_file(path):gmatch "([^\n]*)\n" do
    number = number + 1
    local indent, language = line:match "^( *)```(%a*)$"
    if indent and block then
      block = nil
    elseif indent then
      block = { language = language, indent = #indent, text = "", place = path .. ":" .. number }
      table.insert(page.blocks, block)
    elseif block then
      block.text = block.text .. line:sub(block.indent + 1) .. "\n"
    else
      local heading = line:match "^#+ (.*)"
      if heading then page.anchors[heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")] = true end
      for target in line:gmatch "%]%(([^)]+)%)" do table.insert(page.links, target) end
    end
  end
  return page
end

-- The README first, then docs/ by name.
function manual.pages()
  local paths, pages = { "README.md" }, {}
  for name in lfs.dir "docs" do
    if name:find "%.md$" then table.insert(paths, "docs/" .. name) end
  end
  table.sort(paths)
  for i, path in ipairs(paths) do pages[i] = manual.page(path) end
  return pages
end

return manual
