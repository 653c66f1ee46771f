"""The search for the best layout of a model on a cluster, by branch and bound.

Start at `planned` in `study`. `space` lists the values to try, `tree` groups them into branches
with lower `bounds`, and `search` opens the most promising and simulates their layouts. It begins at
the `baseline`, and looks `nearby` first, where it also tries the switches. `sizes` and `costs`
answer the side questions, `rows` writes it all up, and `buying` plans for several values.
"""
