"""The ops and layers on PyTorch tensors, in `ops` and `nn`. They need no Paddle."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("paddle_tune.torch needs PyTorch; install it with: pip install 'torch>=2.11'")
