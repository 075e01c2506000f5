"""Rewrites that make a program faster and leave its results alone. Start at `scan_fission.py`."""
