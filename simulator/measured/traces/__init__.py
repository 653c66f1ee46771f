"""PyTorch profiler traces: reading them, matching their collectives, and dividing up their time."""
