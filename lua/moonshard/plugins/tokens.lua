-- The built-in token generators.
return {}
