"""The cost model: how long kernels take on a GPU, and how long the host takes to launch them."""
