"""Derive the density of what a sampling program returns.

The program is traced to a graph in which each draw is one step (`replay`), its keys are checked
(`keys`), and the steps are folded into `Law`s (`derive`). Finding a law reads only shapes and
constants; scoring with it is ordinary JAX.
"""
