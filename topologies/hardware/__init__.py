"""GPUs, nodes and clusters, and the presets that name them."""
