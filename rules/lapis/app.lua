-- A JSON API for the blog.
local db = require "lapis.db"
local lapis = require "lapis"
local models = require "models"

local Posts, Users = models.Posts, models.Users

local app = lapis.Application()

local function failure(status, message)
  return { status = status, json = { error = message } }
end

local function is_text(param)
  return type(param) == "string" and param ~= ""
end

local function user_of(request)
  return #request.params.id <= 9 and Users:find(tonumber(request.params.id))
end

app:post("/users", function(self)
  if not is_text(self.params.name) then return failure(400, "a user needs a name") end
  return { status = 201, json = Users:create { name = self.params.name } }
end)

app:get("/users/:id[%d]", function(self)
  local user = user_of(self)
  if not user then return failure(404, "no such user") end
  return { json = { name = user.name, post_count = user.post_count, posts = user:get_posts() } }
end)

app:post("/users/:id[%d]/posts", function(self)
  local user, tags = user_of(self), {}
  if not user then return failure(404, "no such user") end
  for tag in (is_text(self.params.tags) and self.params.tags or ""):gmatch "[^,]+" do tags[#tags + 1] = tag end
  -- A request that ends before COMMIT, by an error or by the early return, is rolled back.
  db.query "BEGIN"
  user:update { post_count = db.raw "post_count + 1" }
  if not is_text(self.params.title) then return failure(400, "a post needs a title") end
  local post = Posts:create { user_id = user.id, title = self.params.title, tags = tags[1] and db.array(tags) }
  db.query "COMMIT"
  return { status = 201, json = post }
end)

-- The newest posts of both databases, merged.
app:get("/posts", function(self)
  local pages = Posts:paginated("ORDER BY id DESC", { per_page = 10 })
  local posts = pages:get_page(self.params.page)
  Posts:preload_relation(posts, "user")
  return { json = { total = pages:total_items(), posts = posts } }
end)

return app
