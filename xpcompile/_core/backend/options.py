"""Parses the option ``torch={...}``, and has ``torch.compile`` itself check it.

The default options need no import of torch.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xpcompile._core.backend.session import session
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function

#: The backends whose output a worker can hand back.
STORABLE_BACKENDS = ("inductor", "eager")


class TorchOptions(NamedTuple):
    """The user's keywords for ``torch.compile``."""

    backend: str | Function
    dynamic: bool | None
    #: ``mode`` or ``options``, if given.
    keywords: Mapping[str, Any]
    #: Whether ``disable=True`` or one of torch's environment variables has turned compiling off.
    disabled: bool
    #: Called when ``torch.compiler.reset()`` has dropped the graphs.
    on_reset: Callable[[], None] = lambda: None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "TorchOptions":
        """Return the options in `given`, or raise what ``torch.compile`` would for them."""
        backend = default_backend() if given.get("backend") is None else given["backend"]
        keywords = {
            name: given[name] for name in ("mode", "options") if given.get(name) is not None
        }
        if keywords or backend not in STORABLE_BACKENDS:
            _validate(given, backend)
        disabled = (
            given.get("disable")
            or "1" in map(os.environ.get, ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"))
            or (compat.has_loaded_dynamo() and compat.dynamo_config.disable)
        )
        return cls(backend, given.get("dynamic"), keywords, bool(disabled))


def default_backend() -> str | Function:
    if not compat.has_loaded_dynamo():
        return "inductor"
    import torch

    getter = getattr(torch.compiler, "get_default_backend", None)  # torch 2.11 has only Inductor.
    return getter() if getter else "inductor"


def _validate(given: Mapping[str, Any], backend: object) -> None:
    """Raise if the options are invalid. This imports Dynamo, so the default options skip it."""
    import torch

    with session():
        if isinstance(backend, str) and backend not in torch.compiler.list_backends(()):
            raise ValueError(
                f"torch has no backend {backend!r}. See torch.compiler.list_backends()."
            )
        if not isinstance(backend, str) and not callable(backend):
            raise TypeError(f"backend must be a name or a callable, not {backend!r}.")
        call_torch_compile(_nothing, **{**given, "backend": backend})


def _nothing() -> None:
    pass


def call_torch_compile(fn: Function, **keywords: Any) -> Function:
    """Return ``torch.compile(fn, fullgraph=True, **keywords)``, without its side effects."""
    import torch

    if isinstance(keywords.get("options"), dict):
        keywords["options"] = dict(keywords["options"])  # torch takes some entries out of it.
    keywords.pop("fullgraph", None)
    # `torch.compile` turns off the validation of distributions' arguments for good.
    validates = compat.validates_distributions()
    try:
        compiled: Function = torch.compile(fn, fullgraph=True, **keywords)
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
    return compiled
