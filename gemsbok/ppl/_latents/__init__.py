"""Take a simulator's continuous draws as latents, where no rule integrates them out.

`choose.py` finds a few draws given which the simulator has a density, after `columns.py` has taken
tables of noise apart. `split.py` cuts it into a program that makes those draws and one that reads
them. `handler.py` puts both in a site's place.
"""
