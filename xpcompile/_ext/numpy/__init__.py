"""Compiles calls on NumPy arrays, by tracing the very NumPy code that the plain call runs.

After the real call, the function is retraced with `proxies` in the place of its arrays. Each NumPy
operation on one reaches the `tracer`, which has a rule in `lowering` turn it into torch's
operations, or else makes it a host call. From there on, it is a trace on tensors like any other.

Start at `frontend`, and then read `tracer`. `inputs` and `results` are the two ends of a warm call.
`substitution` catches the functions that NumPy does not dispatch, such as ``np.asarray``.
"""
