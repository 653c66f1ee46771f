"""What a layout's step time and memory cannot be under. None of this is ever shown as a result.

`passes` prices a stage, with `wires` for its transfers, and `weights` sizes its state. From those,
`outlines` bounds a pipeline by each rank's own work, and `charts` by its longest chain of passes.
`programs` is the closest and the dearest: the longest chain in the real op streams.
"""
