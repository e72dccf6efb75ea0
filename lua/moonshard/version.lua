-- The release that this source belongs to.
return "0.1.0"
