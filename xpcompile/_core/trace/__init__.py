"""For code that Dynamo cannot read: run the real call, and note all that it did and depended on.

The dispatcher enters at `route`. `trace` runs one call under four watchers: the `tracer` for
operators, the `interceptor` for torch's Python API, the `monitor` for Python calls, and the state
that the call can reach. None of that imports Dynamo. `graphs` then calls ``torch.compile``,
in this process or in the worker, and `fitting` connects the result to the recordings it serves.
"""
