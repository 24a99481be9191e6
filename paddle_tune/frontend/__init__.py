"""What every framework's ops share: checks of Python arguments, and tune mode. It imports none."""
