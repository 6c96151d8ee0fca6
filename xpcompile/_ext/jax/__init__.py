"""The JAX backend: ``jax.jit`` for calls, and ``jax.lax`` for control flow."""
