"""Tunes a user's own kernel with the search of `tuning`. It imports no framework."""
