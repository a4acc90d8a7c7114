"""The verbs that users call: solve, train and cross-validate."""
