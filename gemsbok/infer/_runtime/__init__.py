"""Compile, cache and place the work of a fit. Nothing here knows of sites or samplers.

Start with `staging.py`, which splits a function into code and data, and then read `cache.py`.
`devices.py` and `processes.py` deal with sharded data and with jobs of several processes.
"""
