"""Turns Python's own loops and branches into those of a graph.

`source` finds a function's syntax tree, and `translation` cuts it into `nodes` for its control flow
and small functions for all else. The `interpreter` runs those. Where a test depends on the data,
`branches` traces both sides and `fixed_point` a loop's body, each on a `Stage`, and `values` merges
the variables. Start with the example in `translation`, and then read `rewriting`.

Rewritten code is only ever traced. It never runs as the plain call.
"""
