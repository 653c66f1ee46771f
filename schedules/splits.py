"""How many layers each pipeline stage gets."""


def even(layers: int, stages: int) -> list[int]:
    """Sizes differ by at most one. The larger ones go to the middle, away from both ends."""
    size, extra = divmod(layers, stages)
    first = (stages - extra) // 2
    return [size + (first <= stage < first + extra) for stage in range(stages)]


def ends_lighter(layers: int, stages: int) -> list[int]:
    """The embedding and the head each take the place of a layer."""
    sizes = even(layers + 2, stages)
    sizes[0] -= 1
    sizes[-1] -= 1
    return sizes
