"""Writes a result's timeline as trace files, for Perfetto and Holistic Trace Analysis."""
