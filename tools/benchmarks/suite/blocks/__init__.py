"""The parts of model_blocks.py."""
