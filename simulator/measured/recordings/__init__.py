"""One rank of a real program as a workload: what it ran, in what order, and on which groups."""
