"""The JAX backend: ``jax.jit`` for calls, and ``jax.lax`` for control flow."""

from ._compiler import JaxCompiler
from ._engine import INLINE

__all__ = ["INLINE", "JaxCompiler"]
