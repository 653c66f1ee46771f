"""Lists of names: Slurm's hostlist expressions, their order, and how a message shows them."""

import re
from collections.abc import Sequence
from itertools import product
from math import prod

from simulator.errors import refuse
from simulator.scenario.schema.sections import MAX_GPUS
from simulator.units import shown

MAX_NAMES = MAX_GPUS
_LONGEST_NAME = 255  # as in DNS
_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"\s*([0-9]{1,12})(?:-([0-9]{1,12}))?\s*")
_NAMES_SHOWN = 6


def expand(hostlist: str) -> list[str]:
    """Spell out a hostlist.

    >>> expand("n[08-10,12],rack[1-2]a")
    ['n08', 'n09', 'n10', 'n12', 'rack1a', 'rack2a']
    """
    malformed = refuse("", f"{shown(hostlist)} is not a hostlist", "write it like node[01-08,12]")
    too_many = refuse("", f"{shown(hostlist)} has over {MAX_NAMES:,} names", "check its ranges")
    if _ITEM.sub("", hostlist).replace(",", "").strip():
        raise malformed
    names: list[str] = []
    for item in _ITEM.findall(hostlist):
        parts = re.split(r"\[(.*?)\]", item, flags=re.S)
        if len("0".join(parts[::2])) > _LONGEST_NAME:
            raise malformed
        choices = [[part] for part in parts]
        for place in range(1, len(parts), 2):
            choices[place] = []
            for text in parts[place].split(","):
                if not (found := _RANGE.fullmatch(text)):
                    raise malformed
                if not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
                    raise malformed
                if len(choices[place]) + len(numbers) > MAX_NAMES:
                    raise too_many
                choices[place] += [str(number).zfill(len(found[1])) for number in numbers]
            if len(names) + prod(map(len, choices)) > MAX_NAMES:
                raise too_many
        names += map("".join, product(*choices))
    return list(dict.fromkeys(names))


def natural(name: str) -> str:
    """Return a key that sorts node2 before node10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def some(names: Sequence[str]) -> str:
    """List the first few names, and count the others.

    >>> some("abcdefgh")
    'a, b, c, d, e, f and 2 more'
    """
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
