"""The last resort: gives the function itself to ``torch.compile``, and serves calls with that."""

import functools
import itertools
from contextlib import ExitStack, suppress

import torch
from torch.compiler import is_dynamo_compiling

from xpcompile._core.backend.compilation import Compilation, Stopped
from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.dispatch.frontend import Executable
from xpcompile._core.function.job import Job
from xpcompile._core.function.stats import SAVING_PER_OPERATION, Summary
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import MISS, Guard, first_failure, guarded_function
from xpcompile._core.ir.prologue import Serve
from xpcompile._core.runtime.guards import same_device
from xpcompile._core.state.walk import ARGS, KWARGS
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.clones import clone_function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamo import arithmetic, time_limit
from xpcompile._ext.dynamo.audit import Audit
from xpcompile._ext.dynamo.engine import Reading, comptime, own_reading
from xpcompile._ext.dynamo.substitutes import substitute_resolvers

#: The most graphs to compile that each serve only one value of a float or a list.
_MAX_SINGLE_USE = 8
_serials = itertools.count()

#: In the globals of each clone of `entry`, the positions and names of the floats that it gets.
FLOATS: tuple[int | str, ...] = ()


def entry(fn: Function, args: Args, kwargs: Kwargs) -> object:
    """Call `fn`. This is what ``torch.compile`` gets.

    Each graph has a clone of it, so that Dynamo's cache has one entry for that, and xpcompile's own
    guards can decide between two graphs where Dynamo's would not.
    """
    if not is_dynamo_compiling():
        return MISS
    # torch 2.13 puts a changing float that a loop's body meets first in that body, even if it is
    # used outside too. Asking for its type beforehand keeps it outside.
    for key in FLOATS:
        type(args[key] if isinstance(key, int) else kwargs[key])
    comptime(_start)
    result = fn(*args, **kwargs)
    comptime(_finish)
    return result


def _start(context: object) -> None:
    reading = own_reading()
    assert reading is not None
    reading.start(compat.DynamoFrame(context))


def _finish(context: object) -> None:
    reading = own_reading()
    assert reading is not None
    frame = compat.DynamoFrame(context)
    reading.finish(frame)
    # Dynamo calls no backend for a graph without operations, and would run the call plain.
    frame.add_node(torch.zeros, ())


class DynamoReader:
    """Compiles calls of one function with Dynamo, and keeps their graphs."""

    def __init__(self, job: Job, options: TorchOptions) -> None:
        self.job, self.options = job, options
        # Dynamo makes a size dynamic once it has seen two, and keeps that history by this name.
        self.name = f"entry_{next(_serials)}"
        #: How many of the graphs serve only one value of a float or a list.
        self.single_use = 0
        #: These have to live for as long as their graphs are used.
        self._graphs: list[_DynamoGraph] = []

    def compile(self, args: Args, kwargs: Kwargs) -> Executable:
        """Compile a call without running it, in a `session`. Raises a `Failure`."""
        self.job.stats.require_room()
        substitute_resolvers()
        why = self._graphs[-1].why_not(args, kwargs) if self._graphs else ""
        graph = _DynamoGraph(self, args, kwargs, why)
        self._graphs.append(graph)
        gain = graph.compilation.operations * SAVING_PER_OPERATION
        return Executable(graph.linked(), gain, has_all_paths=True)


class _DynamoGraph:
    """One reading of the function, and the compile that follows it."""

    def __init__(self, reader: DynamoReader, args: Args, kwargs: Kwargs, why: str) -> None:
        self._reader, self._job, self._limit = reader, reader.job, ExitStack()
        floats = tuple(key for key, x in (*enumerate(args), *kwargs.items()) if type(x) is float)
        code = entry.__code__.replace(co_name=reader.name)
        self._entry = clone_function(entry, code=code, scope=globals() | {"FLOATS": floats})
        stats = self._job.stats
        account = functools.partial(stats.compiling, self._job.describe(args, kwargs), why)
        self.compilation = done = Compilation(self._entry, reader.options, account, self._review)
        with self._limit, suppress(Stopped):
            reading = Reading(stops=True, start=self._watch, finish=self._audit)
            done.compile(reading, self._job.fn, args, kwargs)
            raise Failure("Dynamo has not read it")
        stats.graph = Summary("dynamo", done.operations, self._labels, [], done.text)

    def _watch(self, frame: compat.DynamoFrame) -> None:
        """Start the time limit, as Dynamo begins to read the function."""
        self._limit.close()  # Dynamo may start a trace over.
        self._limit.enter_context(time_limit.limited(frame))

    def _audit(self, frame: compat.DynamoFrame) -> None:
        """Raise a `Failure` if the finished trace cannot be trusted, or else add guards to it."""
        self._limit.close()
        self._has_side_effects = frame.has_side_effects()
        if frame.draws_in_python():  # That would happen outside the graph, before a failed check.
            raise Failure("it draws random numbers in Python")
        if frame.returns_generator():  # It would be an iterator over what it yields at once.
            raise Failure("it returns a generator")
        arithmetic.require_exact(frame.graphs(), frame.codes())
        audit = Audit(frame.guarded_values(), frame.codes(), self._job.parameters.names)
        local = ex.display(dict, ("fn", self._job.fn, "args", ARGS, "kwargs", KWARGS))
        device = [Guard("the current device", (x,)) for x in same_device()]
        self._guards = [Guard("", (), "L", local), *device, *audit.guards]
        self._labels = audit.labels

    def _review(self) -> None:
        """Raise a `Failure` if the function keeps needing a graph for each value."""
        fixed_size, fixed_float = compat.fixed_numbers(compat.detect_fake_mode())
        if fixed_size:
            raise Failure("it needs the value of a size that changes")
        # A list that the function appends to is guarded by its length.
        self._reader.single_use += self._has_side_effects or fixed_float
        if self._reader.single_use > _MAX_SINGLE_USE:
            raise Failure("it needs the value of a float or a list that keeps changing")

    def linked(self) -> Serve:
        """Return a function that checks the guards which Dynamo lacks, and then calls `entry`."""
        scope = ex.Scope({"G": self._entry.__globals__})
        run = ex.call(self.compilation.run, self._job.fn, ARGS, KWARGS)
        return scope.define(guarded_function(self._guards, [f"return {run.render(scope)}"], scope))

    def why_not(self, args: Args, kwargs: Kwargs) -> str:
        """Return why this graph has not served a call."""
        failed = first_failure(self._guards, G=self._entry.__globals__, args=args, kwargs=kwargs)
        return f"{failed.label} changed" if failed else "something that it reads has changed"
