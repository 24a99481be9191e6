"""What is kept on disk: the op-config file and the measurement log beside it."""
