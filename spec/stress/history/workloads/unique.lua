-- Racing inserts of one unique value, which the engine checks on every node.
return require "spec.stress.history.signups"("member")
