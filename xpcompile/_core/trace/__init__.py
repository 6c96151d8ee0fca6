"""Runs a call, and makes a trace of all that it did and depended on.

Start at `driver`, which runs one call and returns a `trace`. The `tracer` builds the graph, the
`monitor` sees Python's calls, and `state.walk` the objects that the call can reach. They share a
`run`. A `retrace` runs the call again, with each `extension` that it needs. None of that imports
torch: `tensors` adds what does.

Once its graph is compiled, `fitting` links that with each trace that it serves.
"""
