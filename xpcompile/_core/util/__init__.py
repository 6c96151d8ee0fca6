"""What every other package builds on: errors, options, containers, the resolver and counts.

It imports no other package of xpcompile, and no array library but NumPy.
"""
