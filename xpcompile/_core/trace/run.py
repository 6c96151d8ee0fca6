"""The state of one run under the tracer: whether tracing is active, paused or has failed."""

import gc
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NamedTuple, TypeVar

from xpcompile._core.state import effects
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.walk import Change, PythonState
from xpcompile._core.trace.trace import Notes
from xpcompile._core.util import advice, interrupts
from xpcompile._core.util.cleanup import Cleanup
from xpcompile._core.util.errors import Failure, Hint, as_failure
from xpcompile._core.util.origin import stack_of
from xpcompile._core.util.ownership import is_own_file

T = TypeVar("T")


class Abort(BaseException):
    """Ends a retrace or a speculative block, before it does anything that cannot be undone."""


class _Pause:
    """Pauses tracing. A context manager from `contextlib` would take a tenth of a trace's time."""

    def __init__(self, run: "Run") -> None:
        self.run = run

    def __enter__(self) -> None:
        self.run.paused += 1

    def __exit__(self, *exception: object) -> None:
        self.run.paused -= 1


class Retrace(NamedTuple):
    """Marks a run that is not the user's own call, and so must end before it has any effect."""

    #: What callbacks have changed in the real call.
    volatile: Sequence[Change]
    #: The ids of the inputs that are copies, which the run may change.
    scratch: Collection[int] = ()
    #: Whether torch's generators are going to be rewound, so that the run may draw from them.
    may_draw: bool = False
    #: The function that guards are to look at, if a clone of it runs.
    function: object = None


class Run:
    """The state that the tracer, the interceptor and the monitor share. It knows no array library.

    Parameters
    ----------
    state
        The Python objects that the call can reach.
    entry
        The frame that makes the call.
    retrace
        ``None`` for the user's own call, which goes on after a failure. A retrace ends there.
    is_speculative
        Whether the run may take paths that no real call has taken, whose effects are unknown.
    """

    def __init__(
        self, state: PythonState, entry: FrameType, retrace: Retrace | None, *, is_speculative: bool
    ) -> None:
        self.state, self.entry, self.notes = state, entry, Notes()
        self.retrace, self.is_retrace = retrace, retrace is not None
        self.is_speculative = is_speculative
        self.failure: Failure | None = None
        #: A failure that is going to end the run at its next use of the array library.
        self.overdue: Failure | None = None
        #: How many pauses are open. Nothing is traced unless this is zero.
        self.paused = 0
        #: For each loop body or branch that is being traced, the state that it must not change.
        self.speculations: list[PythonState] = []
        #: How many of those are the body of a loop.
        self.looping = 0
        self._is_running = False

    @property
    def active(self) -> bool:
        return not self.paused and self.failure is None

    @property
    def has_data(self) -> bool:
        """Whether arrays have the values that they have at this point of the real call."""
        return not (self.speculations or self.notes.is_cut_short)

    @property
    def may_be_untaken(self) -> bool:
        """Whether the running code may be on a path that no real call has taken."""
        return bool(self.speculations) or self.is_speculative

    @property
    def aborts(self) -> bool:
        """Whether `stop` ends what is running."""
        return bool(self.speculations) or (self.is_retrace and self._is_running)

    def pause(self) -> "_Pause":
        """Return a context in which operators run without being traced."""
        return _Pause(self)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Trace again inside a pause."""
        paused, self.paused = self.paused, 0
        try:
            yield
        finally:
            self.paused = paused

    @contextmanager
    def pausing_for_finalizers(self) -> Iterator[None]:
        """Pause whenever this thread collects garbage. What runs then is no part of the call."""
        thread = threading.get_ident()

        def on_collection(phase: str, info: object) -> None:
            if threading.get_ident() == thread:
                self.paused += 1 if phase == "start" else -1

        def remove() -> None:
            if on_collection in gc.callbacks:
                gc.callbacks.remove(on_collection)

        with Cleanup(remove):
            gc.callbacks.append(on_collection)
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """Mark the call of the function, and catch the `Abort` that may end a retrace."""
        self._is_running = True
        try:
            with suppress(*[Abort] * self.is_retrace):
                yield
        finally:
            self._is_running = False

    def stop(self, failure: Failure, frame: FrameType | None = None) -> None:
        """Give up tracing. The call goes on as a plain one, unless this run `aborts`."""
        if self.failure is None:
            stack = failure.stack or stack_of(frame or sys._getframe(), self.entry)
            # A warning that comes after a look at the data is probably about that data.
            is_about_data = failure.hint is Hint.WARNS and self.notes.path
            hint = Hint.OTHER_CALL if is_about_data else failure.hint
            self.failure = failure.copy(stack=stack, hint=hint)
            self.state.meter.is_abandoned = True
        if self.aborts:
            raise Abort

    def attempt(self, note: Callable[..., T], *args: object) -> T | None:
        """Return ``note(*args)``, or ``None`` if tracing has stopped or stops there.

        The tracer's own work goes through this, so that its errors become failures and never reach
        the user's code.
        """
        try:
            return note(*args) if self.failure is None else None
        except Exception as error:
            interrupts.reraise(error)
            self.stop(as_failure(error))
            return None

    def caller(self) -> FrameType:
        """Return the innermost frame that is neither xpcompile's nor torch's."""
        frame = sys._getframe()
        while frame.f_back is not None and frame is not self.entry:
            module = frame.f_globals.get("__name__", "")
            if not (is_own_file(frame.f_code.co_filename) or module.partition(".")[0] == "torch"):
                break
            frame = frame.f_back
        return frame

    def frames(self, frame: FrameType | None) -> list[FrameType]:
        """Return a frame of the call, followed by those that have led to it."""
        frames = []
        while frame is not None and frame is not self.entry:
            frames.append(frame)
            frame = frame.f_back
        return frames

    def note_path(self, outcome: object) -> None:
        """Add a value that Python has read from the data to the path of the trace."""
        self.notes.path.append(repr(outcome))
        self.notes.reads.append(stack_of(self.caller(), self.entry))


def warned() -> Failure:
    """Return the failure for a call that issues a warning."""
    return Failure(*effects.WARNS, hint=Hint.WARNS)


def side_effect(changes: Sequence[Fact]) -> Failure:
    """Return the failure for these changes. It names one of the user's objects if it can."""
    fact = min(changes, key=lambda fact: fact.of_library)
    if isinstance(fact.contents, bytes):  # The state of a generator.
        return Failure(*effects.RANDOM)
    cause = f"it changes {fact.label.rstrip('.')}, a side effect"
    return Failure(cause, advice.CALLBACK, hint=Hint.CHANGES_STATE)
