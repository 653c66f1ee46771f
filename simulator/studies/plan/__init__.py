"""The search for the best layout of a model on a cluster, by branch and bound.

Start at `planned` in `study`. `space` lists the values to try, `tree` groups them into branches
with lower `bounds`, and `search` opens the most promising and simulates their layouts. `baseline`,
`sizes` and `costs` answer the side questions, and `rows` writes it all up.
"""
