"""What a layout's step time and memory cannot be under. None of this is ever shown as a result.

`passes` prices a stage, with `communication` for its transfers, `weights` sizes its state, and
`traffic` times FSDP's. From those, `work` bounds a pipeline by each rank's own work, and `path` by
its longest chain of passes. `programs` is the tightest and the slowest: the longest chain of ops in
the lowered programs, with what `borrowing` of SMs adds.
"""
