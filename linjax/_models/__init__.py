"""One family a file: its parameters, scores, loss and exact solution."""
