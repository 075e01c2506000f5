"""What the laws of sums of normals are built from. The rules themselves are in `rules/`.

`affine.py` writes such a sum as a function of standard normal noise. The other files take that
function, where it is a model with random effects, to a density whose cost is linear in the rows:

1. `coefficients.py` finds the few elements of noise that each row reads, and their coefficients.
   `indices.py` keeps track of which elements those are, even where an index is traced.
2. `design.py` sorts that noise into each row's own, and nested, dense and crossed effects.
3. `elimination.py` integrates the effects out, and `row_by_row.py` does so one row at a time.
   `groups.py` has the sums by group that this takes.
"""
