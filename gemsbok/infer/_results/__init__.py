"""Turn a method's points into a `Posterior`, and say when it can't be trusted.

Start with `collect.py`, and then read `posterior.py`. `diagnostics.py` gives the warnings, and
`arviz.py` makes summaries and files.
"""
