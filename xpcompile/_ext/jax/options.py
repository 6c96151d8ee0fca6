"""What ``jax={...}`` says about the function's own parameters, which ``jax.jit`` does not see."""

import inspect
from typing import Any, Literal

import jax

from xpcompile._core.function.arguments import arrays_in
from xpcompile._core.function.job import Job
from xpcompile._core.function.options import require_known
from xpcompile._ext.jax.values import Arguments

BY_PARAMETER = (
    *("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"),
    *("in_shardings", "out_shardings"),
)


def validate(job: Job) -> None:
    """Raise what ``jax.jit`` would."""
    require_known(job.options.jax, list(inspect.signature(jax.jit).parameters)[1:], "jax={...}")

    def proxy() -> None:
        pass

    vars(proxy)["__signature__"] = job.parameters.signature
    jax.jit(proxy, **job.options.jax)


def _named(job: Job, given: Arguments, option: str) -> list[bool]:
    """For each argument, whether ``<option>_argnums`` or ``<option>_argnames`` has it."""

    def listed(kind: str) -> list[Any]:
        value = job.options.jax.get(f"{option}_{kind}")
        return [] if value is None else [value] if isinstance(value, (int, str)) else list(value)

    count, parameters = len(given.args), job.parameters.names
    numbers = [i + count if i < 0 else i for i in listed("argnums")]
    names = [*listed("argnames"), *(parameters[i] for i in numbers if 0 <= i < len(parameters))]
    named = enumerate(job.parameters.named(given.args, given.kwargs))
    return [name in names or (i < count and i in numbers) for i, (name, _) in named]


def positions(job: Job, given: Arguments, option: Literal["static", "donate"]) -> list[int]:
    """Those of the static numbers, or of the donated arrays."""
    found: list[int] = []
    start, named = 0, job.parameters.named(given.args, given.kwargs)
    for is_named, (_, value) in zip(_named(job, given, option), named, strict=True):
        contents = Arguments((value,), {}, given.captured)
        count = len(contents.numbers if option == "static" else contents.arrays)
        if is_named:
            found += range(start, start + count)
        start += count
    return found


def in_shardings(job: Job, given: Arguments) -> list[object]:
    """One for each of the call's arrays."""
    pairs = zip(given.args, _named(job, given, "static"), strict=False)
    dynamic = tuple(value for value, is_static in pairs if not is_static)
    wanted = job.options.jax["in_shardings"]
    return spread(tuple(wanted) if type(wanted) is list else wanted, dynamic, given.arrays)


def spread(shardings: object, tree: object, arrays: list[jax.Array]) -> list[object]:
    """For each of `arrays`, the one of `shardings` at or above its place in `tree`."""
    found: dict[int, list[object]] = {}

    def assign(sharding: object, part: object) -> None:
        for array in arrays_in(part, through_objects=True):
            found.setdefault(id(array), []).append(sharding)

    jax.tree.map(assign, shardings, tree, is_leaf=lambda x: x is None)
    return [(found.get(id(x)) or [None]).pop(0) for x in arrays]
