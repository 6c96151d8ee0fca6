"""What a profile or trace hook has to mind."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def profile_hook(hook: Callable[[FrameType, str, Any], object] | None) -> Iterator[None]:
    """Set the profile hook of this thread, and give a profiler its place back afterwards."""
    before: Any = sys.getprofile()
    try:
        sys.setprofile(hook)
        yield
    finally:
        if hasattr(before, "enable"):  # cProfile, which cannot be set from Python.
            sys.setprofile(None)
            before.enable()
        else:
            sys.setprofile(before)


def refresh_locals(frame: FrameType) -> None:
    """Call this last in a hook that has read ``f_locals``.

    Python 3.11 writes that snapshot back to the frame's cells when the hook returns. An old one
    would undo what another thread has assigned since.
    """
    if frame.f_code.co_freevars:
        frame.f_locals  # noqa: B018
