"""The convex minimiser: the mean of a pointwise loss of linear scores, plus an elastic net."""
