"""The replay again, compiled by numba, for runs in which many ranks differ.

It gives every op the same nanosecond as `simulator.engine.replay`, whose files have the same names.
"""
