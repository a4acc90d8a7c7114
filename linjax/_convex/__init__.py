"""The minimiser of a linear model's penalised loss. `docs/minimiser.md` explains it."""
