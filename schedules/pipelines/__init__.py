"""Pipeline schedules: pure functions from (ranks, microbatches, chunks) to each rank's order."""
