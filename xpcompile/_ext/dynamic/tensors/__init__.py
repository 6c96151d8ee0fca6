"""Traces a call on tensors for any size and any number, with the proxies of `_ext.dynamic`.

Torch's C++ bakes sizes into the ATen operations that it issues. So where sizes change, `calls`
keeps the calls of torch's Python API instead, for Dynamo to trace with symbolic sizes. No shape is
inferred here: when Python asks for one, the graph gets a marker, and the compile says what it is.
`scalars` turns numbers into tensors, and `ops` has the operations that all this adds to a graph.

Start with `extension`, which hooks into the tracer, and then read `symbolic`.
"""
