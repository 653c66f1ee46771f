"""Where a job runs: devices, graph builders, routes, and what a collective puts on each link."""
