"""Compiles the calls on tensors. ``docs/architecture.md`` follows one from start to end.

`_api` enters at `dispatch`, with `numpy_input` for NumPy arrays. Each of these imports only from
those before it: `compat`, `ir`, `runtime`, `state` and `passes`, `executors`, `frontends`,
`worker`, `dispatch`, `numpy_input`.
"""
