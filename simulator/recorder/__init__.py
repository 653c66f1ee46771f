"""Makes recordings. `launch` runs the user's script with `inside`, and `stored` writes the file.

It has run on CPUs, with PyTorch 2.14 and 2.16, under DDP, FSDP2, tensor parallelism, DeepSpeed and
torchtitan. Its CUDA streams, marks of events and peak memory have run only against mocks. A
prototype of the approach ran on an H100 with PyTorch 2.11.
"""
