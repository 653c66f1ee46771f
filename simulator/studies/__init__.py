"""Questions that take more than one simulation to answer."""
