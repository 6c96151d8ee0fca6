"""The facts of a `State` as generated code, which a warm call runs in about a microsecond."""

from collections.abc import Sequence
from typing import Any

import torch

from ...._typing import Args, Kwargs
from .. import _private
from .._plan import MISS, Plan
from .state import State


def _default_device() -> Any:
    return _private.function_mode_count() and [
        getattr(mode, "device", None) for mode in _private.function_modes()
    ]


class Guards:
    def __init__(self, state: State, count: int, keywords: Sequence[str]) -> None:
        facts = state.facts
        tensors = [fact for fact in facts if isinstance(fact.value, torch.Tensor) and not fact.test]
        names = [fact.name for fact in tensors]
        self.scope: dict[str, Any] = {
            **state.constants,
            "MISS": MISS,
            "settings_hold": _private.GlobalStateGuard().check,
            "default_device": _default_device,
            "any_device": _private.function_mode_count,
            "tensors_match": _private.TensorGuards(
                *(fact.value for fact in tensors),
                dynamic_dims_sizes=None,
                dynamic_dims_strides=None,
            ).check,
        }
        #: What the user calls each guarded thing, with the statements that check it.
        self.checks = [
            (
                "the number of arguments",
                _require(f"len(args) == {count} and [*kwargs] == {list(keywords)}"),
            )
        ]
        for fact in facts:
            self.checks.append((fact.label, [f"{fact.name} = {fact.source}", *_require(fact.test)]))
        for label, scope in state.sizes:
            self.checks.append((label, _require(f"len({state.constant(scope)}) == {len(scope)}")))
        device = _default_device()
        test = f"default_device() == {state.constant(device)}" if device else "not any_device()"
        self.scope |= state.constants
        self.checks.append(("a setting of torch", _require(f"settings_hold() and {test}")))
        self.checks.append(
            ("the type or layout of an array", _require(f"tensors_match({', '.join(names)})"))
        )
        if len(names) > 1:  # `x is y` may have decided something.
            identities = ", ".join(f"id({name})" for name in names)
            distinct = (
                " is not ".join(names)
                if len(names) == 2
                else f"len({{{identities}}}) == {len(names)}"
            )
            self.checks.append(("which arrays are the same", _require(distinct)))
        self.labels = list(
            dict.fromkeys(
                f.label.rstrip(".")
                for f in facts
                if f.label and "_" not in f.name[1:].lstrip("0123456789")[2:]
            )
        )
        self.hold = self.plan(["return True"], {})

    def plan(self, body: Sequence[str], names: dict[str, Any]) -> Plan:
        """A function that runs `body`, with the guarded variables, if the guards hold."""
        lines = [
            "def plan(args, kwargs):",
            "    try:",
            *(f"        {line}" for _, statements in self.checks for line in statements),
            "    except Exception:",
            "        return MISS",
            *(f"    {line}" for line in body),
        ]
        scope = {**self.scope, **names}
        exec(compile("\n".join(lines), "<xpcompile guards>", "exec"), scope)
        plan: Plan = scope.pop("plan")
        return plan

    def first_change(self, args: Args, kwargs: Kwargs) -> str | None:
        """The label of the first guard that fails."""
        scope = {**self.scope, "args": args, "kwargs": kwargs}
        for label, statements in self.checks:
            try:
                exec("\n".join(statements).replace("return MISS", "raise LookupError"), scope)
            except Exception:
                return label.rstrip(".")
        return None


def _require(test: str) -> list[str]:
    return [f"if not ({test}): return MISS"] if test else []
