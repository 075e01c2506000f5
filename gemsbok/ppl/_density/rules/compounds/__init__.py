"""Hidden draws that integrate out in closed form: conjugate pairs, thinning and sums.

All three ask which family a law belongs to, and look the answer up in a table.

- `families`: each family's parameters, density and sums. Start here.
- `members`: the family of a law.
- `links` and `routes`: how a parameter depends on a hidden draw, and on which of its elements.
- `pairs`: the table of conjugate pairs. `children` finds one in a program, and `conjugates` has
  its law.
- `thinning`, `sums` and `finite_sums`: the other laws. `summands` and `sameness` serve the sums.
"""
