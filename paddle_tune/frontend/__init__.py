"""What every framework shares: the ops' signatures, their checks and tune mode. It imports none."""
