"""Colours, after Okabe and Ito's and Paul Tol's schemes for colour-blind readers."""

from collections.abc import Mapping

INK, MUTED, RULE, IDLE = "#222222", "#666666", "#d9d9d9", "#eeeeee"

# What a GPU or a stream can be doing, in the order of legends and stacks.
KINDS: Mapping[str, str] = {
    "compute": "#0072b2",
    "forward": "#0072b2",
    "backward": "#e69f00",
    "input gradient": "#d55e00",
    "weight gradient": "#009e73",
    "recompute": "#f0e442",
    "optimizer": "#808080",
    "other compute": "#a9b7c6",  # beside passes, such as the copies of sharded weights
    "tp": "#882255",
    "cp": "#999933",
    "ep": "#9467e0",
    "pp": "#222222",
    "dp": "#e095c0",
    "host": "#8c6d4f",
    "generation": "#44aa99",
    "tail": "#ffc9bd",  # idle, behind the longest response
    "phase": "#4d5866",  # the lane that names a step's phases
}
# The categories of a step's time.
TIME: Mapping[str, str] = {**KINDS, "bubble": "#c4c4c4", "waiting": "#56b4e9"}
PHASES: Mapping[str, str] = {
    "generation": KINDS["generation"],
    "log_probs": KINDS["forward"],
    "reference": "#88ccee",
    "teacher": "#332288",
    "critic": "#999933",
    "update": KINDS["backward"],
    "sync": KINDS["dp"],
}
MEMORY: Mapping[str, str] = {
    "parameters": "#0072b2",
    "gradients": "#e69f00",
    "optimizer": "#999999",
    "activations": "#56b4e9",
    "buffers": "#cc79a7",
}
TIERS: Mapping[str, str] = {
    "scale-up": "#882255",
    "pcie": "#808080",
    "nic": "#d55e00",
    "leaf-spine": "#0072b2",
    "spine-core": "#222222",
    "gateway": "#999933",
    "site-site": "#9467e0",
}
OTHER_TIERS = ("#009e73", "#e69f00", "#9467e0", "#cc79a7", "#999933")
LIMIT = "#d55e00"
FAULT = "#cc1111"

# The colours of a page, which has two themes. Pipeline transfers are as dark or light as its text.
LIGHT: Mapping[str, str] = {
    "paper": "#ffffff",
    "ink": INK,
    "muted": MUTED,
    "rule": RULE,
    "idle": IDLE,
    "fault": FAULT,
    "pp": KINDS["pp"],
    "tp": KINDS["tp"],
}
DARK: Mapping[str, str] = {
    "paper": "#111111",
    "ink": "#e8e8e8",
    "muted": "#a6a6a6",
    "rule": "#484848",
    "idle": "#2b2b2b",
    "fault": "#ff6b6b",
    "pp": "#e8e8e8",
    "tp": "#b8437d",
}

PALEST = 0.55  # the share of white in a rank's last chunk


def colour_of(kind: str, shade: float = 0.0) -> str:
    """Return the colour of a kind of op. A shade of 0 is the full colour, and 1 the palest."""
    paled = (round(c + (255 - c) * shade * PALEST) for c in bytes.fromhex(KINDS[kind][1:]))
    return "#" + bytes(paled).hex()


def ink_on(colour: str) -> str:
    """Choose dark or white text, whichever is readable on this background colour."""
    red, green, blue = bytes.fromhex(colour[1:])
    return INK if 0.299 * red + 0.587 * green + 0.114 * blue > 135 else "#ffffff"
