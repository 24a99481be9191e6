"""A stand-in for FastDeploy on the CPU: its names, signatures and order of calls, and no more.

It follows the expert backend at FastDeploy's commit 39d329f, and the layers and loaders at 0009064.
What paddle_tune replaces raises, as the real kernel does for a shape that it was not built for.
"""
