"""Traces sizes and numbers through Python code, so that one graph can serve all their values.

The call is retraced with `proxies` for the sizes and numbers that have changed between calls. The
tracer in `symbolic` writes what Python does to them into the prologue, which later calls run in
place of the function: arithmetic as it was, and each comparison as a guard. Any use that is not
understood *specializes* the number, with a guard on its exact value.

Start with `symbolic`. Only the subpackage `tensors` knows torch. That, `_ext.numpy.numbers` and
`_ext.jax.numbers` each subclass the symbolic tracer.
"""
