"""Use a posterior with a program, on the same data or on new: predictions and held-out scores.

Start with `predict.py`. `fitted.py` matches a posterior's draws with the program's sites, and
`traps.py` warns where a prediction may not mean what its user thinks.
"""
