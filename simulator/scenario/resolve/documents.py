"""`batch.documents` as the lengths to draw from."""

from schedules.documents import Documents
from simulator.errors import refuse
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
    if section.lengths is not None and (section.median or section.sigma is not None):
        raise refuse(
            KEY, "has both lengths and a distribution", "keep lengths, or median and sigma"
        )
    if isinstance(section.lengths, list):
        documents = Documents(tuple(section.lengths))
    elif section.lengths is not None:
        documents = Documents(read_lengths(source.file(f"{KEY}.lengths", section.lengths)))
    elif section.median and section.sigma is not None:
        documents = Documents(median=section.median, sigma=section.sigma)
    else:
        cause = "has a median but no sigma" if section.median else "needs lengths, or a median"
        raise refuse(KEY, cause, "write it like {median: 600, sigma: 1.2}")
    length = batch.seq_len or 1
    each = 1 if batch.packing == "padded" else length / documents.mean(length)
    if (count := (batch.global_ or 1) * each) > MAX_DOCUMENTS:
        cause = f"makes some {count:,.0f} documents a step, over the limit of {MAX_DOCUMENTS:,}"
        raise refuse(KEY, cause, "lengths are in tokens: check them, or lower batch.global")
    return documents
