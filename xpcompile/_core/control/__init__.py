"""The rules of loops and branches, written once for every array library.

Start reading at `engine`. The public functions in `_api.control` pick an `Engine`, and `loops`
drives it. `eager` has the engine of plain calls. Those that trace are in `_core.trace.engine`,
`_ext.jax.engine` and `_ext.dynamo.engine`.
"""
