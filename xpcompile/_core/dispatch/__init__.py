"""Serves the calls of one function on tensors: from a graph if one fits, else on the way to one.

`dispatcher` has what all calls go through. A graph comes from `foreground`, which compiles while
the call waits, or from `background`, which asks the worker and holds a `trial`. Only the first of
these imports Dynamo, so `choice` loads it when it is needed.
"""
