"""`batch.documents` as the lengths to draw from."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from schedules.documents import Documents
from simulator.errors import refuse
from simulator.scenario.read.files import unreadable
from simulator.scenario.read.lengths import read_lengths
from simulator.scenario.read.source import Source
from simulator.scenario.schema import sections as schema

KEY = "batch.documents"
MAX_DOCUMENTS = 4_000_000  # in a step


def resolve_documents(batch: schema.Batch, source: Source) -> Documents | None:
    """The batch's documents, or None if each sequence is one document."""
    section = batch.documents
    if section is None:
        return None
    documents = lengths_of(section, KEY, source)
    length = batch.seq_len or 1
    each = 1 if batch.packing == "padded" else length / documents.mean(length)
    if (count := (batch.global_ or 1) * each) > MAX_DOCUMENTS:
        cause = f"makes some {count:,.0f} documents a step, over the limit of {MAX_DOCUMENTS:,}"
        raise refuse(KEY, cause, "lengths are in tokens: check them, or lower batch.global")
    return documents


def lengths_of(section: schema.Documents, key: str, source: Source) -> Documents:
    """The lengths that the section at this key lists, names or describes."""
    if section.lengths is not None and (section.median or section.sigma is not None):
        raise refuse(
            key, "has both lengths and a distribution", "keep lengths, or median and sigma"
        )
    if isinstance(section.lengths, list):
        documents = _listed(tuple(section.lengths))
    elif section.lengths is not None:
        path = source.file(f"{key}.lengths", section.lengths)
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
        documents = _from_file(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    elif section.median and section.sigma is not None:
        documents = _log_normal(section.median, section.sigma)
    else:
        cause = "has a median but no sigma" if section.median else "needs lengths, or a median"
        raise refuse(key, cause, "write it like {median: 600, sigma: 1.2}")
    return documents


# A study's variants get one object, so they share its reading and the steps drawn from it.
@lru_cache(maxsize=4)
def _from_file(path: Path, version: tuple[int, ...]) -> Documents:
    return Documents(read_lengths(path))


@lru_cache(maxsize=4)
def _listed(lengths: tuple[int, ...]) -> Documents:
    return Documents(np.array(lengths, np.int64))


@lru_cache(maxsize=4)
def _log_normal(median: float, sigma: float) -> Documents:
    return Documents(median=median, sigma=sigma)
