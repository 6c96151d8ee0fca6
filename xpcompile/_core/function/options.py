"""The options of `xp_compile`, and the mode that overrides them."""

import difflib
import os
from collections.abc import Collection, Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from xpcompile._core.function import context

_MODES = ("off", "on", "strict")
#: The value of ``numpy`` for `wrap` if none is given. It is "torch", but is never strict.
IMPLIED = "implied"
_TORCH_KEYWORDS = ("backend", "disable", "dynamic", "fullgraph", "mode", "options")


def require_known(names: Collection[str], known: Collection[str], where: str) -> None:
    """Raise `TypeError` for a name that is not `known`, and suggest a close one."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            guess = f"Did you mean {close[0]!r}? " if close else ""
            listed = ", ".join(known)
            raise TypeError(f"{where} has no option {name!r}. {guess}The options are {listed}.")


def _require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


@dataclass(frozen=True)
class Options:
    """The checked options of `xp_compile`, which documents them."""

    strict: bool = False
    #: ``None`` is "auto", unless something else implies "first".
    when: str | None = None
    #: "plain", "torch", or `IMPLIED`.
    numpy: str = "plain"
    max_graphs: int = 32
    torch: Mapping[str, Any] = field(default_factory=dict)
    jax: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any], numpy: str = "plain") -> "Options":
        """Return the options for a user's keyword arguments, or raise if one is invalid."""
        require_known(given, [option.name for option in fields(cls)], "xp_compile")
        _require_choice("numpy", given.get("numpy", "plain"), ("plain", "torch"))
        given = {"numpy": numpy, **given}
        for name, compiler in (("torch", "torch.compile"), ("jax", "jax.jit")):
            keywords = given.get(name)
            if keywords is not None and not isinstance(keywords, Mapping):
                raise TypeError(
                    f"{name} must be a dict of keyword arguments for {compiler}, not {keywords!r}."
                )
            given[name] = dict(keywords or {})
        return cls(**given)

    def __post_init__(self) -> None:
        if not isinstance(self.strict, bool):
            raise TypeError(f"strict must be True or False, not {self.strict!r}.")
        if self.when is not None:
            _require_choice("when", self.when, ("auto", "first", "hot"))
        if not isinstance(self.max_graphs, int) or isinstance(self.max_graphs, bool):
            raise TypeError(f"max_graphs must be an integer, not {self.max_graphs!r}.")
        if self.max_graphs < 1:
            raise ValueError(f"max_graphs must be at least 1, not {self.max_graphs}.")
        require_known(self.torch, _TORCH_KEYWORDS, "torch={...}")

    @property
    def waits(self) -> bool:
        """Whether these options have torch compile in the calling process, and not in a worker."""
        if self.when is None:
            return self.strict or self.torch.get("backend") is not None
        return self.when != "auto"


def mode(value: Literal["off", "on", "strict"], /) -> AbstractContextManager[None]:
    """Switch compiling off, on or to strict, for the current thread or task.

    The environment variable ``XPCOMPILE_MODE`` sets the default.

    Parameters
    ----------
    value
        ``"off"`` runs every function plain, with ``xp`` still injected. ``"on"`` follows each
        function's own options. ``"strict"`` treats every function as ``strict=True``.

    Examples
    --------
    >>> import torch, xpcompile
    >>> double = xpcompile.xp_compile(lambda x: 2 * x)
    >>> with xpcompile.mode("off"):
    ...     double(torch.ones(2))
    tensor([2., 2.])
    """
    _require_choice("mode", value, _MODES)
    return context.in_mode(value)


# A miss in `os.environ` raises inside and costs more than the rest of a warm call's dispatch, so
# the warm path asks the dict behind it.
ENVIRONMENT: Container[object] = getattr(os.environ, "_data", os.environ)
MODE_KEY = getattr(os.environ, "encodekey", str)("XPCOMPILE_MODE")


def current_mode() -> str:
    """Return the mode that `mode` has set, or else ``XPCOMPILE_MODE``, or else ``"on"``."""
    chosen = context.CURRENT.get().mode
    if chosen is None:
        chosen = (MODE_KEY in ENVIRONMENT and os.environ["XPCOMPILE_MODE"]) or "on"
        _require_choice("XPCOMPILE_MODE", chosen, _MODES)
    return chosen
