-- The release that this source belongs to.
return "0.2.0"
