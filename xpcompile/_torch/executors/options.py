"""What ``torch={...}`` asks for, checked by ``torch.compile`` itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from xpcompile._core.aliases import Function
from xpcompile._torch import compat
from xpcompile._torch.executors.session import session


@dataclass(frozen=True)
class TorchOptions:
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
        """Raises what ``torch.compile`` would."""
        backend = given.get("backend")
        keywords = {
            name: given[name] for name in ("mode", "options") if given.get(name) is not None
        }
        with session():
            if backend is None:  # torch 2.11 has no other default.
                backend = getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
            if isinstance(backend, str) and backend not in torch.compiler.list_backends(()):
                raise ValueError(
                    f"torch has no backend {backend!r}. See torch.compiler.list_backends()."
                )
            if not isinstance(backend, str) and not callable(backend):
                raise TypeError(f"backend must be a name or a callable, not {backend!r}.")
            tried = call_torch_compile(_nothing, **{**given, "backend": backend})
        disabled = tried is _nothing or compat.dynamo_config.disable
        return cls(backend, given.get("dynamic"), keywords, disabled)


def _nothing() -> None:
    pass


def call_torch_compile(fn: Function, **keywords: Any) -> Function:
    """``torch.compile(fn, fullgraph=True, **keywords)``, which here leaves nothing else changed."""
    if isinstance(keywords.get("options"), dict):
        keywords["options"] = dict(keywords["options"])  # torch takes some entries out of it.
    keywords.pop("fullgraph", None)
    validates = compat.validates_distributions()
    try:
        compiled: Function = torch.compile(fn, fullgraph=True, **keywords)
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
    return compiled
