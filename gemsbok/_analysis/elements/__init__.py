"""Sets of an array's elements, and how moving data carries them from one array to another.

The inverse planner may know only part of an array. `sets.py` has such a part (`Elements`), built of
the blocks in `ndslice.py`. `index_maps.py` has the maps between two arrays' elements (`Link`), and
`movement.py` finds the links of a slice, a transpose, a gather and so on.
"""
