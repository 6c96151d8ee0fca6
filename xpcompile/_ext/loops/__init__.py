"""Turns Python's own loops and branches into those of a graph.

`source` finds a function's syntax tree, and `translation` cuts it into `nodes` for its control
flow and small functions for all else. The `interpreter` runs those. Where a test depends on the
data, `branches` and `settling` trace each way on a `Stage`, and `values` merges the variables.

Nothing of this ever runs a call that a user has made. It is only traced or rehearsed.
"""
