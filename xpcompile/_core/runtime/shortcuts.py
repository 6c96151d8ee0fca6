"""The switch for the shortcuts, which lean on torch's internals for speed alone.

``launcher`` calls Inductor's kernels directly, ``loader`` loads them without importing Inductor,
``guards`` checks tensors in C++, and ``replay`` captures a GPU's launches in CUDA graphs.
"""

import os
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

from xpcompile._core.function.stats import logger
from xpcompile._core.util import interrupts
from xpcompile._core.util.errors import summary

T = TypeVar("T")
Shortcut: TypeAlias = Literal["launcher", "loader", "guards", "replay"]

#: The shortcuts that have raised, and so have turned themselves off.
_unfit: set[Shortcut] = set()


def is_on(name: Shortcut) -> bool:
    return name not in _unfit and os.environ.get("XPCOMPILE_SHORTCUTS") not in ("0", "off")


def attempt(name: Shortcut, make: Callable[[], T]) -> T | None:
    """Return ``make()``, or ``None`` if the shortcut is off. An exception turns it off."""
    if not is_on(name):
        return None
    try:
        return make()
    except Exception as error:
        interrupts.reraise(error)
        _unfit.add(name)
        logger.info("the %s shortcut does not fit this torch, and is off: %s", name, summary(error))
        return None
