-- The built-in sharding algorithms.
return {}
