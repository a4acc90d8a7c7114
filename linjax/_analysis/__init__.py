"""What can be said about a fit: leverage, leave-one-out scores and inference."""
