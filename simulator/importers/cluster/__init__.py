"""The graph of a real cluster, from the output of the tools that describe it."""
