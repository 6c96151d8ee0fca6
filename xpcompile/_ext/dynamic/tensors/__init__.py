"""Records a call for any size and any number, with the stand-ins of `xpcompile._ext.dynamic`.

Torch's C++ bakes sizes into the ATen operations that it issues. So where sizes change, `watchers`
keep the calls of torch's Python API instead, for Dynamo to trace with symbolic sizes. No shape is
inferred here: when Python asks for one, the graph gets a marker, and the compile says what it is.
`scalars` turns numbers into tensors, and `nodes` has what all this adds to a graph.
"""
