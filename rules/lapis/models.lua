local Model = require("lapis.db.model").Model

return {
  Users = Model:extend("users", {
    relations = { { "posts", has_many = "Posts", key = "user_id", order = "id" } },
  }),

  -- With the sharding key in the primary key, `post:update` and `post:delete` go to one database.
  Posts = Model:extend("posts", {
    primary_key = { "user_id", "id" },
    timestamp = true,
    relations = { { "user", belongs_to = "Users" } },
  }),
}
