"""Hugging Face configs as the keys of a scenario's `model`. Start at `reader.py`."""
