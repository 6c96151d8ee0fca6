"""Calls from a running graph back to Python: callbacks, and library code that needs NumPy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from xpcompile._core.function import context
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.ir.template import Template, variables_of
from xpcompile._core.util.containers import transform


class HostCall(NamedTuple):
    """A call from a graph back to Python."""

    name: str
    #: Builds ``(function, args, kwargs)`` around the tensors from the graph.
    template: Template
    #: The `outline` that the result must have, or ``None`` for a callback, whose result is ignored.
    expected: tuple[object] | None = None

    def perform(self, inputs: Sequence[Tensor], variables: Mapping[str, object]) -> list[Tensor]:
        """Call the function, and return its tensors. Raises `GuardFailure` for another outline."""
        fn, args, kwargs = self.template.build([x.clone().detach() for x in inputs], variables)
        result = fn(*args, **kwargs)
        if self.expected is None:
            return []
        expected = transform(
            lambda x: inputs[x.index].shape[x.axis] if type(x) is SizeOf else x, self.expected
        )
        if outline(result) != expected:
            raise GuardFailure
        return [y.resolve_conj().contiguous() for y in tensors_in(result)]


@dataclass(frozen=True)
class SizeOf:
    """Stands in an `outline` for the size of one of the call's inputs along an axis."""

    index: int
    axis: int


def outline(result: object, sizes: Mapping[object, SizeOf] = {}) -> tuple[object]:
    """Return a result with each tensor replaced by its shape, dtype and device.

    A size that is a key of `sizes` is replaced by its value there.
    """

    def described(x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        return [sizes.get(size, size) for size in x.shape], x.dtype, x.device

    return (transform(described, result),)


@dataclass(eq=False)
class Link:
    """Connects one run of a graph to Python. The graph names each of `calls` by its index."""

    calls: Sequence[HostCall]
    variables: Mapping[str, object]
    replay: context.Replay = field(default_factory=context.Replay)

    def perform(self, index: int, ok: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Make a host call, and return ``[ok, *results]``.

        The flag `ok` goes in and comes out, which keeps the compiler from reordering the calls.
        """
        if not ok:
            raise GuardFailure
        call = self.calls[index]
        if call.expected is not None:
            return [ok.clone(), *call.perform(inputs, self.variables)]
        if not context.is_silent():
            self.replay.delivered += 1
            try:
                call.perform(inputs, self.variables)
            except Exception as error:  # The plain call that takes over raises it again.
                self.replay.error = error
                raise
        return [ok.clone()]


def perform(index: int, ok: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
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
