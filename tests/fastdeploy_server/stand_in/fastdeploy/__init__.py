"""A stand-in for FastDeploy on the CPU: its names, signatures and order of calls, and no more.

It follows the expert backend at FastDeploy's commit 0011ed0, weight_only.py at c6a1dba, moe.py at
8149c36, activation.py at 7d42a53, and the linear layers and loaders at 0009064. The kernels that
paddle_tune replaces raise.
"""
