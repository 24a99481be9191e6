"""One module an op: its description for the registry, and the workload that measures it."""
