-- HINT_INLINE: a Groovy expression of the hint, named `value`, gives the target's name.
local inline = require "moonshard.plugins.algorithms.inline"

local VARIABLES = { "value" }

return {
  kind = "algorithm",
  name = "HINT_INLINE",
  partial = true,
  props = {
    ["algorithm-expression"] = { type = "string", default = "${value}" },
    ["java-type"] = inline.props["java-type"],
  },

  new = function(props, targets)
    local as_given = inline.new(props, targets, VARIABLES).exact
    -- A number in a comment comes as a numeric, and is a BigInteger to ShardingSphere.
    local big = { ["algorithm-expression"] = props["algorithm-expression"], ["java-type"] = "BigInteger" }
    local compiles, as_big = pcall(inline.new, big, targets, VARIABLES)
    local of_numeric = compiles and not props["java-type"] and as_big.exact or as_given
    return {
      exact = function(value, type_name)
        return ((type_name == "numeric" and of_numeric or as_given)(value, type_name))
      end,
    }
  end,
}
