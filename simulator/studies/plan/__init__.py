"""The search for the best layout of a model on a cluster, by branch and bound.

Start at `planned` in `study`. `space` says which keys are open, and `choices` and `switches` list
their values. `tree` groups them into `branches` with lower `bounds`, for which `pricing`,
`pipelines`, `shardings` and `generators` share the work. `search` opens the most promising and
simulates their layouts. It begins at the `baseline`, and looks `nearby` first. `sizes` and `costs`
answer the side questions, `rows` writes it all up, and `buying` plans for several values.
"""
