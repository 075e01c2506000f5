"""`ppl.describe`: `table` finds a program's sites and their parents, and `svg` draws them."""
