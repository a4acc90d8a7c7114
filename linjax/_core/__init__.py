"""The contract that every model keeps: inputs, abstract models and results."""
