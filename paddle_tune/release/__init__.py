"""Checks to run before shipping: of an op-config file, and of the machine."""
