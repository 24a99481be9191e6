"""The parts of tools/check_install.py."""
