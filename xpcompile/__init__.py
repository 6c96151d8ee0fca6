"""Compile array API code whole, with the same answer as the plain call."""

from xpcompile import _pickles  # noqa: F401
from xpcompile._api.control import callback, check, cond, fori_loop, is_tracing, scan, while_loop
from xpcompile._api.decorator import clear, stats, xp_compile
from xpcompile._api.explain import explain
from xpcompile._api.overview import report, wait
from xpcompile._api.wrap import wrap
from xpcompile._core.function.options import mode
from xpcompile._core.function.resolver import array_namespace
from xpcompile._core.util.errors import CompileError, FallbackWarning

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
    "report",
    "scan",
    "stats",
    "wait",
    "while_loop",
    "wrap",
    "xp_compile",
]
