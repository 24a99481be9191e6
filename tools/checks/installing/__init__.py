"""The parts of tools/checks/check_install.py."""
