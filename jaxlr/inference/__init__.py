"""Standard errors, tests, intervals and effects, from derivatives of the same cost."""
