"""NUTS, around BlackJAX's kernel.

Start with `nuts.py`, which sets the chains up, and `sampling.py`, which runs them side by side.
`chain.py` is one chain and its compiled loop, and `adaptation.py` fits its preconditioner.
"""
