-- SQL's NULL: the null light userdata, which is also `cjson.null` and `ngx.null`.
return require("cjson").null
