"""Moments, whitening and eigenproblems. Knows no model."""
