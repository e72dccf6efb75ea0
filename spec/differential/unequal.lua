-- What the generator knows of spec/fixtures/unequal, in the form of model.lua.
local column = require("spec.differential.model").column

local account_key, account = column("account_id", "int", "account", true), column("account_id", "int", "account")
local post, topic = column("post_id", "int", "post"), column("topic_id", "int", "topic")
local region, day = column("region_id", "int", "region"), column("day", "date")
local tag, name = column("tag", "text", "tag"), column("name", "text", "tag")

-- `join_only` columns have equal values that print differently, such as 7 and 7.0, so no query may select them.
return {
  { name = "account", primary = "account_id", weight = 3, related = true,
    account_key, name, region, column("joined", "date") },
  { name = "post", weight = 4, related = true, post, account_key, topic, tag, column("price", "numeric"), day },
  { name = "reply", primary = "reply_id", weight = 2, related = true, column("reply_id", "int", "post"), account_key,
    post, column("author_id", "int", "account"), column("votes", "int") },
  { name = "click", primary = "click_id", weight = 3, join_only = { column("loose_id", "int", "account") },
    column("click_id", "int", "post", true), account, post, tag, day, column("score", "real") },
  { name = "follow", weight = 3, join_only = { column("loose_tag", "text", "tag") },
    column("follower_id", "int", "account", true), account, column("weight", "int") },
  { name = "ban", primary = "ban_id", weight = 2,
    join_only = { column("padded_tag", "text", "tag"), column("float_id", "int", "account") },
    column("ban_id", "int", "topic", true), account },
  { name = "tag", primary = "tag", weight = 2, column("tag", "text", "tag", true), topic, column("uses", "int") },
  { name = "topic", primary = "topic_id", weight = 1, related = true, topic, name },
  { name = "region", primary = "region_id", weight = 1, region, name, topic },
}
