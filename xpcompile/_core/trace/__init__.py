"""Runs a call on tensors, and makes a trace of all that it did and depended on.

Start at `driver`, which runs one call and returns a `trace`. Four parts watch the call: the
`tracer` sees ATen operators, the `interceptor` torch's Python API, the `monitor` Python's calls,
and `state.walk` the objects that the call can reach. They share a `run`. `retrace` runs the call
again, with each `extension` that it needs. None of that imports Dynamo.

Once its graph is compiled, `fitting` links that with each trace that it serves.
"""
