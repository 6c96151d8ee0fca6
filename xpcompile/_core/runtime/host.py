"""Calls from a running graph back to Python: callbacks, and library code that needs NumPy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.function import context
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.primitives import module_of
from xpcompile._core.ir.template import Template, variables_of
from xpcompile._core.state.kinds import is_tensor
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.containers import transform, walk


class HostCall(NamedTuple):
    """A call from a graph back to Python."""

    name: str
    #: Builds ``(function, args, kwargs)`` around the arrays from the graph.
    template: Template
    #: The `outline` that the result must have, or ``None`` for a callback, whose result is ignored.
    expected: tuple[object] | None = None
    #: Whether the function takes and returns NumPy's arrays, even in a graph that runs on tensors.
    is_for_numpy: bool = False

    def perform(self, inputs: Sequence[Array], variables: Mapping[str, object]) -> list[Array]:
        """Call the function, and return its arrays. Raises `GuardFailure` for another outline."""
        copies = [
            np.asarray(x).copy("K") if self.is_for_numpy else x.clone().detach() for x in inputs
        ]
        fn, args, kwargs = self.template.build(copies, variables)
        result = fn(*args, **kwargs)
        if self.expected is None:
            return []
        expected = transform(
            lambda x: inputs[x.index].shape[x.axis] if type(x) is SizeOf else x, self.expected
        )
        if outline(result) != expected:
            raise GuardFailure
        results = arrays_of(result)
        return results if self.is_for_numpy else [y.resolve_conj().contiguous() for y in results]


@dataclass(frozen=True)
class SizeOf:
    """Stands in an `outline` for the size of one of the call's inputs along an axis."""

    index: int
    axis: int


def _is_array(x: object) -> bool:
    return type(x) is np.ndarray or is_tensor(x)


def arrays_of(result: object) -> list[Array]:
    """Return the arrays in the result of a host call."""
    return list(filter(_is_array, walk(result)))


def outline(result: object, sizes: Mapping[object, SizeOf] = {}) -> tuple[object]:
    """Return a result with each array replaced by its shape, dtype and device.

    A size that is a key of `sizes` is replaced by its value there.
    """

    def described(x: Any) -> object:
        if not _is_array(x):
            return x
        return [sizes.get(size, size) for size in x.shape], x.dtype, x.device

    return (transform(described, result),)


@dataclass(eq=False)
class Link:
    """Connects one run of a graph to Python. The graph names each of `calls` by its index."""

    calls: Sequence[HostCall]
    variables: Mapping[str, object]
    replay: context.Replay = field(default_factory=context.Replay)

    def perform(self, index: int, ok: Array, inputs: Sequence[Array]) -> list[Array]:
        """Make a host call, and return ``[ok, *results]``.

        The flag `ok` goes in and comes out, which keeps the compiler from reordering the calls.
        """
        if not ok:
            raise GuardFailure
        call, xp = self.calls[index], module_of(ok)
        if call.expected is not None:
            results = call.perform(inputs, self.variables)
            return [xp.ones_like(ok), *(map(xp.asarray, results) if call.is_for_numpy else results)]
        if not context.is_silent():
            self.replay.delivered += 1
            try:
                call.perform(inputs, self.variables)
            except Exception as error:  # The plain call that takes over raises it again.
                self.replay.error = error
                raise
        return [xp.ones_like(ok)]


def perform(index: int, ok: Array, inputs: Sequence[Array]) -> list[Array]:
    """Call `Link.perform` on the link of the call in progress. Graphs call this as a node."""
    link = context.CURRENT.get().link
    assert isinstance(link, Link)
    return link.perform(index, ok, inputs)


def linked(calls: Sequence[HostCall], fn: object, *args: object) -> ex.Expression:
    """Return the expression ``fn(*args)``, run with a `Link` if the graph in `fn` makes `calls`."""
    if not calls:
        return ex.call(fn, *args)
    variables = variables_of(call.template for call in calls)
    return ex.call(_run, ex.call(Link, calls, variables), fn, *args)


def _run(link: Link, fn: Callable[..., object], *args: object) -> object:
    token = context.CURRENT.set(context.CURRENT.get()._replace(link=link))
    try:
        return fn(*args)
    except Exception as error:  # The plain call has to skip the callbacks that have happened.
        if not link.replay.delivered:
            raise
        raise GuardFailure(link.replay) from error
    finally:
        context.CURRENT.reset(token)


def recomputing(link: object) -> AbstractContextManager[None]:
    """Return a context in which the backward pass can run a graph again, without its callbacks."""
    return context.changed(link=link, replay=context.Replay(silent=True))
