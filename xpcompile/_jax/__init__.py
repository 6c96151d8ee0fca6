"""The JAX backend: ``jax.jit`` for calls, and ``jax.lax`` for control flow."""

from xpcompile._jax.compiler import JaxCompiler
from xpcompile._jax.engine import INLINE

__all__ = ["INLINE", "JaxCompiler"]
