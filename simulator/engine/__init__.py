"""Replays op streams on a network: `traffic` routes, `folding` reduces, `replay` runs."""
