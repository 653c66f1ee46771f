"""What runs beside the passes: gathers, reductions, offloading and the optimizer step."""
