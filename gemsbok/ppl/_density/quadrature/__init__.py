"""Adaptive quadrature of many one-dimensional integrals at once, for `rules/integrated.py`.

- `parts.py` finds which element of a hidden draw each cell of a result depends on.
- `line.py` maps a finite interval onto that draw's support.
- `integrand.py` traces the function to integrate, and finds where its formula changes.
- `panels.py` cuts the interval into panels, until their errors are small enough.
- `integral.py` gives the value, its derivatives, and a draw in proportion to the integrand.
"""
