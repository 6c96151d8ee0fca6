"""Compile array API code whole, with the same answer as the plain call."""

from ._compile import clear, stats, xp_compile
from ._config import mode
from ._control import callback, check, cond, fori_loop, is_tracing, scan, while_loop
from ._errors import CompileError, FallbackWarning
from ._explain import explain
from ._namespace import array_namespace
from ._wrap import wrap

__all__ = [
    "CompileError",
    "FallbackWarning",
    "array_namespace",
    "callback",
    "check",
    "clear",
    "cond",
    "explain",
    "fori_loop",
    "is_tracing",
    "mode",
    "scan",
    "stats",
    "while_loop",
    "wrap",
    "xp_compile",
]
