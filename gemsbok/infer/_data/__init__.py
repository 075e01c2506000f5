"""Read a user's data, refuse what can't be right, and keep private copies of it.

Start with `read.py`. `index_checks.py` looks at what the program does with the data, and
`copies.py` protects a fit from later changes to the user's arrays.
"""
