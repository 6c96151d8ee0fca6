"""Retraces a call on tensors with the user's functions rewritten by `_ext.loops`.

It is a dynamic trace in which Python's loops and branches become blocks. Nothing need be known of
the real call, since the retrace ends before any effect or change. Start with `extension`, which
hooks into the tracer, and then read `stage`.
"""
