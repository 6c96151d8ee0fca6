"""Support for JAX's arrays: ``jax.jit`` for calls, and ``jax.lax`` for control flow.

Start with `frontend`, where the dispatcher enters. `trace` makes a jaxpr of a call, with the core's
guards and monitor around JAX's own tracers, and `executable` compiles and links that.
"""
