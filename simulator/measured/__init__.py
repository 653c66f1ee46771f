"""Readers of what real runs leave behind: profiler traces, training logs and nccl-tests output."""
