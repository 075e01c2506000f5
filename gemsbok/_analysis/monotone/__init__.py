"""Prove that an elementwise function of one unknown is monotone, or at least one-to-one.

Take `where(x > 0, x, exp(x) - 1)`. It passes through these modules in order:

1. `extract.py` cuts the function out of the graph, as a tree of operations on x.
2. `to_symbolic.py` removes its branches. It gives `exp(x) - 1` for x <= 0, and `x` for x > 0.
   `symbolic.py` has the smooth terms on such pieces.
3. `monotonicity.py` checks that each term is monotone, and that their images don't overlap. For a
   CDF it also checks that the pieces go one way together.
"""
