"""What to change in a job that does not fit.

`savings` lists the ways to save memory, `search` combines them without a replay, `layouts` chooses
tp and pp together, and `fitting` replays the best combinations and words those that fit.
"""
