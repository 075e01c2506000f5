"""The public methods. Each builds a `Model`, finds points, and hands them to `Results`.

Start with `unconstrain.py`, which does only that. BlackJAX is imported at the first fit that needs
it, since importing it starts JAX's backend. What we assume of it is in `assumptions.py`.
"""
