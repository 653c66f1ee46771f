"""What to change in a job that has been run.

`what_if` replays the moves that may shorten its step. If it does not fit, `estimates` combines
those that save memory without a replay, and `fitting` replays and words the best combinations.
"""
