"""Compiles calls on NumPy arrays, by tracing the very NumPy code that the plain call runs.

After the real call, the function is retraced with `proxies` in the place of its arrays. Each NumPy
operation on one reaches the `tracer`. The `decompositions` rewrite it as `primitives`, and the
`recorder` makes a node of each. Anything else becomes one of the `host_calls`.

Only `lowering` imports torch, and that runs in the worker. `runtime` runs the kernels that it sends
back.

Start at `frontend`, and then read `tracer`. `inputs` and `results` are the two ends of a warm call.
`substitution` catches the functions that NumPy does not dispatch, such as ``np.asarray``.
"""
