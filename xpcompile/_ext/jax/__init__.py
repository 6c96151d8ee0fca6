"""Support for JAX's arrays: ``jax.jit`` for calls, and ``jax.lax`` for control flow.

The dispatcher enters at `frontend`. `trace` makes a jaxpr of a call, with the core's guards and
monitor around JAX's own tracers, and `executable` compiles and links that.
"""
