-- The built-in decorators.
return {}
