"""The rules of loops and branches, written once for every array library.

The public functions in `_api.control` pick an `Engine`, and `loops` drives it. `eager` is the
engine of plain calls; those that trace are in `_jax` and `_torch.frontends`.
"""
