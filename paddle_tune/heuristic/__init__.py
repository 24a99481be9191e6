"""Makes the learned heuristic: shapes to time, a model from their timings, and its regret."""
