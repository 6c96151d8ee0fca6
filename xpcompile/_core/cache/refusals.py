"""Remembers in the disk cache that a graph was slower than the plain call.

Only such a result of a validation is stored. So what is on disk can keep a call plain, but never
lets a graph serve.
"""

import struct
import time

from xpcompile._core.cache.store import RESULT, Store

#: A refusal holds for this long, since the machine may just have been busy.
LIFETIME_SECONDS = 7 * 24 * 3600.0
#: The seconds of the plain call, and the ``time.time()`` at which the refusal expires.
_FORMAT = struct.Struct("<dd")


def read(name: str) -> float | None:
    """Return the seconds of the plain call that a refusal assumes, if there is one that holds."""
    data = Store(RESULT).read(name)
    if data is None or len(data) != _FORMAT.size:
        return None
    plain, expiry = _FORMAT.unpack(data)
    return plain if 0 < expiry - time.time() <= LIFETIME_SECONDS else None


def write(name: str, plain_seconds: float) -> None:
    Store(RESULT).write(name, _FORMAT.pack(plain_seconds, time.time() + LIFETIME_SECONDS))


def discard(name: str) -> None:
    Store(RESULT).discard(name)
