"""Translates ``jax={...}`` from the function's parameters to the inputs that ``jax.jit`` sees."""

import inspect
from typing import Any, Literal

import jax

from xpcompile._core.function.job import Job
from xpcompile._core.function.options import require_known
from xpcompile._core.state.objects import Tree
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._ext.jax.arguments import may_hold_arrays

_BY_PARAMETER = (
    *("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"),
    *("in_shardings", "out_shardings"),
)


def validate(job: Job) -> None:
    """Raise the error that ``jax.jit`` would raise for these options, if any."""
    require_known(job.options.jax, list(inspect.signature(jax.jit).parameters)[1:], "jax={...}")

    def stub() -> None:
        pass

    vars(stub)["__signature__"] = job.parameters.signature
    jax.jit(stub, **job.options.jax)


def arguments_in(
    job: Job, args: Args, kwargs: Kwargs, option: Literal["static", "donate"]
) -> list[int]:
    """Return the positions of the arguments that ``<option>_argnums`` or ``_argnames`` names."""

    def listed(kind: str) -> list[Any]:
        value = job.options.jax.get(f"{option}_{kind}")
        return [] if value is None else [value] if isinstance(value, (int, str)) else list(value)

    count, parameters = len(args), job.parameters.names
    numbers = [i + count if i < 0 else i for i in listed("argnums")]
    names = [*listed("argnames"), *(parameters[i] for i in numbers if 0 <= i < len(parameters))]
    named = enumerate(job.parameters.named(args, kwargs))
    return [i for i, (name, _) in named if name in names or (i < count and i in numbers)]


def for_jit(
    job: Job, args: Args, kwargs: Kwargs, arrays: list[Array], count: int, *, may_donate: bool
) -> Kwargs:
    """Return the keywords for a function of `count` inputs, of which `arrays` are the first."""
    given, values = job.options.jax, [*args, *kwargs.values()]
    keywords = {name: x for name, x in given.items() if name not in _BY_PARAMETER}
    if may_donate and (positions := arguments_in(job, args, kwargs, "donate")):
        donated = set(map(id, Tree([values[i] for i in positions], may_hold_arrays).leaves))
        keywords["donate_argnums"] = [i for i, x in enumerate(arrays) if id(x) in donated]
    if "in_shardings" in given:
        static, wanted = arguments_in(job, args, kwargs, "static"), given["in_shardings"]
        dynamic = tuple(x for i, x in enumerate(args) if i not in static)
        shardings = _spread(tuple(wanted) if type(wanted) is list else wanted, dynamic, arrays)
        keywords["in_shardings"] = (*shardings, *[None] * (count - len(arrays)))
    return keywords


def out_shardings(job: Job, result: object, arrays: list[Array]) -> list[object]:
    """Return a sharding for each of the arrays in a result."""
    wanted = job.options.jax.get("out_shardings")
    return [None] * len(arrays) if wanted is None else _spread(wanted, result, arrays)


def _spread(shardings: object, tree: object, arrays: list[Array]) -> list[object]:
    """Return for each of `arrays` the one of `shardings` at or above its place in `tree`."""
    found: dict[int, list[object]] = {}

    def assign(sharding: object, part: object) -> None:
        for leaf in Tree(part, may_hold_arrays).leaves:
            found.setdefault(id(leaf), []).append(sharding)

    jax.tree.map(assign, shardings, tree, is_leaf=lambda x: x is None)
    return [(found.get(id(x)) or [None]).pop(0) for x in arrays]
