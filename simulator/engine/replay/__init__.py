"""The replay on SimPy. `run.replay` is its only entry, and its state stays in this folder."""
