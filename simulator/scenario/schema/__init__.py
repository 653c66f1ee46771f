"""The keys of a scenario, with their types, defaults and lines in the manual."""
