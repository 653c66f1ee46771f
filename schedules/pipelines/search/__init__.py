"""The search for the quickest order of forwards and split backwards within a memory limit."""
