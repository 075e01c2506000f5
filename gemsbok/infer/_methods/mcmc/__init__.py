"""NUTS, around BlackJAX's kernel.

Start with `nuts.py`, which drives all the chains. `chain.py` is one chain and its compiled loop,
`adaptation.py` fits its preconditioner, and `chain_pool.py` runs chains side by side.
"""
