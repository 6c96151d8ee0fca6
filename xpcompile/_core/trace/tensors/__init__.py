"""Traces a call on tensors.

Start at `driver`. The `tracer` sees ATen operators, the `interceptor` torch's Python API, and
`torch_calls` tells the monitor about torch's own Python functions.
"""
