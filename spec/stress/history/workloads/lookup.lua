-- Racing inserts of one unique value, which are checked and read through a lookup index.
local workload = require "spec.stress.history.signups"("subscriber")
workload.lookup_column = "email"
return workload
