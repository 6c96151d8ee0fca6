"""The guards on tensors and on torch's settings, in Python and, as a shortcut, in C++."""

from collections.abc import Mapping

import torch

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.ir.prologue import Prologue
from xpcompile._core.runtime import accelerators
from xpcompile._core.runtime.dict_versions import by_versions
from xpcompile._core.runtime.surroundings import Layout, Settings
from xpcompile._core.util import compat


def settings_guards(settings: Settings) -> tuple[Guard, ...]:
    """Return the guard that torch's settings are still these."""
    return _settings_guards(ex.call(settings.hold))


def layout_guards(tensors: Mapping[str, Layout]) -> tuple[Guard, ...]:
    """Return the guards for some variables, each of which holds a tensor with this layout."""
    return _layout_guards(*(ex.call(x.admits, ex.Variable(name)) for name, x in tensors.items()))


def in_cpp(prologue: Prologue, tensors: Mapping[str, Layout], settings: Settings) -> Prologue:
    """Return an equivalent prologue with checks in C++. `settings` must be the present ones."""
    layouts = tensors.values()
    check_settings, check_tensors = compat.checks_in_cpp(
        [x.example(has_memory=False) for x in layouts],
        [list(x.spec.shape) for x in layouts],
        [list(x.spec.strides) for x in layouts],
    )
    if settings.default_device is None:  # Otherwise a mode is active, which C++ does not look at.
        has_mode = ex.call(torch.overrides.has_torch_function_unary, None)
        checks = _settings_guards(ex.call(check_settings), ex.same(has_mode, False), *same_device())
        prologue = prologue._replace(settings=checks)
    arrays = _layout_guards(ex.call(check_tensors, *map(ex.Variable, tensors)))
    version = compat.dict_version
    libraries = by_versions(prologue.libraries, lambda dicts: [*map(version, dicts)])
    return prologue._replace(libraries=libraries, arrays=arrays)


def same_device() -> tuple[ex.Expression, ...]:
    """Return the condition that the current device is the present one, if torch knows any."""
    index = accelerators.current_index
    return (ex.equal(ex.call(index), index()),) if accelerators.module() else ()


def _settings_guards(*conditions: ex.Expression) -> tuple[Guard, ...]:
    return (Guard("a setting of torch", conditions),)


def _layout_guards(*conditions: ex.Expression) -> tuple[Guard, ...]:
    return (Guard("the type or layout of an array", conditions),)
