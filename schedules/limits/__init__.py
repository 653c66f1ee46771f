"""What the current release of each framework cannot run, although it can be simulated."""
