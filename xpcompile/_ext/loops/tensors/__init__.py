"""A rehearsal of the user's functions as `_control.rewriting` has rewritten them.

It is a general recording in which Python's loops and branches become blocks. Nothing need be known
of the real call: the rehearsal ends before any effect or change.
"""
