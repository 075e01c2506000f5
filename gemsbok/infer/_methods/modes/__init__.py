"""Find a density's maximum, and check that it is one. Start with `estimates.py`."""
