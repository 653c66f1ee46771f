"""Traces for other tools: Perfetto, and Holistic Trace Analysis."""
