"""Has a call that is starting run with other globals, which no other call or thread then sees.

A clone of a function cannot take the place of a method, a property or an operator. A profile hook
sees all of those start, so it can give the frame itself the globals that a clone would have.
Python has no API for that, so this writes the one pointer that CPython's frame has to them.
"""

import ctypes
from types import FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
#: In CPython 3.11 to 3.14, a frame object starts with ``f_back`` and then a pointer to the
#: interpreter's frame. That has its globals among its first few words.
_FRAME_POINTER, _WORDS = object.__basicsize__ + _WORD, 6


class Redirections:
    """The frames that run with other globals. Each has to get its own back before those die."""

    def __init__(self) -> None:
        #: Each frame's own globals, and those that it has now. The frame only borrows them.
        self._scopes: dict[FrameType, tuple[dict[str, Any], dict[str, Any]]] = {}

    def redirect(self, frame: FrameType, scope: dict[str, Any]) -> None:
        if frame.f_globals is not scope:
            self._scopes[frame] = frame.f_globals, scope
            _set_globals(frame, scope)

    def restore(self, frame: FrameType) -> None:
        if frame in self._scopes:
            _set_globals(frame, self._scopes[frame][0])
            del self._scopes[frame]

    def restore_all(self) -> None:
        for frame in list(self._scopes):
            self.restore(frame)

    __del__ = restore_all  # In case an interrupt has kept that from being called.


def _set_globals(frame: FrameType, scope: dict[str, Any]) -> None:
    """Overwrite the word that holds the frame's globals. Raises `ValueError` if none does."""
    address = ctypes.c_size_t.from_address(id(frame) + _FRAME_POINTER).value
    words = (ctypes.c_size_t * _WORDS).from_address(address)
    words[list(words).index(id(frame.f_globals))] = id(scope)
