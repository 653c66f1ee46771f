"""The code that runs in the user's process. It needs only PyTorch and the standard library.

It is loaded by path under a name of its own, so its imports are relative.
"""
