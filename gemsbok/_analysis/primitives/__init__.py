"""What each JAX primitive does to its operands, written down once.

Inverses, densities and reversible backprop all ask the same questions of an operation: does it
only move data, is it linear, is it elementwise and monotone, and which axes does it keep apart?
Start at `table.py`, which has one entry for each primitive, and the functions that read it.

- `curves.py` is the part of the table for monotone primitives.
- `promised.py` makes such an entry from a rule that a user registered.
- `axis_rules.py` has the rules that entries name for following an axis.
- `intervals.py` has the rules that entries name for bounding a result.
"""
