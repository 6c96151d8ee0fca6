"""Follows sizes and numbers through Python code, so that one graph can serve all their values.

`variation` finds which of a call's sizes and numbers change. The call is then rehearsed with
`substitutes` for those. A `symbolic` writes what Python does to them in a `prologue`, which later calls
run in place of the function: arithmetic as it was, and each comparison as a guard. Whatever is not
understood *pins* the number, with a guard on its very value.

Nothing here knows an array library. `_torch` and `_jax` each extend the follower.
"""
