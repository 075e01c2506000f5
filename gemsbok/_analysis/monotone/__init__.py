"""Prove that an elementwise function of one unknown is monotone, or at least one-to-one.

Take `where(x > 0, x, exp(x) - 1)`. It passes through these modules in order:

1. `extract.py` cuts the function out of the graph, as a tree of operations on x.
2. `to_symbolic.py` removes its branches. It gives `exp(x) - 1` for x <= 0, and `x` for x > 0.
   `split_interval.py` finds such pieces, and `symbolic.py` has the smooth terms on them.
3. `injectivity.py` checks that each term is monotone, and that their images don't overlap.
4. `monotonicity.py` also checks that the pieces go one way together, which a CDF needs.
"""
