-- For `lapis migrate`. Each statement reaches both databases.
local schema = require "lapis.db.schema"

local types = schema.types

return {
  function()
    schema.create_table("users", {
      { "id", types.serial },
      { "name", types.text },
      { "post_count", types.integer },
      "PRIMARY KEY (id)",
    })
    schema.create_table("posts", {
      { "id", "bigint NOT NULL" },
      { "user_id", types.foreign_key },
      { "title", types.text },
      { "summary", types.text { null = true } },
      { "created_at", types.time },
      { "updated_at", types.time },
      "PRIMARY KEY (user_id, id)",
    })
  end,

  function()
    schema.add_column("posts", "tags", types.text { array = true, null = true })
    schema.create_index("posts", "id")
  end,
}
