"""Rows, moments, whitening, eigenproblems and the convex minimiser. Knows no model."""
