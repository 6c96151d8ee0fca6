"""Limits what the user's code may do while a path is traced that no real call has taken.

To notice an effect afterwards would be too late, so only calls that are known to have none may
start.
"""

import sys
import traceback
from types import CodeType, FrameType

from xpcompile._core.util import advice, bytecode
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Location, stack_of
from xpcompile._core.util.ownership import is_own_file, is_trusted

#: The standard modules whose functions have no effect but on their arguments.
_COMPUTING = frozenset(
    "abc bisect collections collections_abc contextlib copy copyreg dataclasses decimal enum "
    "fractions frozen_importlib functools heapq importlib inspect json numbers operator pprint re "
    "reprlib statistics string textwrap types typing weakref weakrefset".split()
)
#: The functions of other modules that have no effect, or none that the monitor would miss.
_ONLY_LOOKING = frozenset(
    "__contains__ __enter__ __exit__ __getitem__ __init__ critical current_thread debug error "
    "exception get getLogger getenv info isEnabledFor is_scripting is_tracing log main_thread "
    "warning".split()
)
_FILTERING = ("filterwarnings", "simplefilter")
#: The parts of torch that reach files or other processes from C++.
_WITH_EFFECTS = (
    *("torch.distributed", "torch.export", "torch.hub", "torch.jit", "torch.onnx"),
    *("torch.package", "torch.profiler", "torch.serialization", "torch.utils.tensorboard"),
)


def require_known(frame: FrameType) -> None:
    """Raise if the user's code calls a function of Python's or torch's that may have effects."""
    module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    package = module.partition(".")[0]
    is_local = name in _FILTERING and _filters_are_own(frame)
    if name.startswith("<") or name in _ONLY_LOOKING or is_local:
        return
    if package in sys.stdlib_module_names:
        is_known = package.lstrip("_") in _COMPUTING and name not in ("callback", "push")
    else:
        is_known = not module.startswith(_WITH_EFFECTS)
    # The loops extension makes calls on behalf of the user's code, so its frames are skipped.
    caller = frame.f_back
    while not is_known and caller is not None and is_own_file(caller.f_code.co_filename):
        caller = caller.f_back if "loops" in str(caller.f_globals.get("__name__")) else None
    if not is_known and caller is not None and not is_trusted(caller):
        cause = f"it calls {package}.{name}, maybe a side effect"
        raise Failure(cause, advice.CALLBACK, stack_of(caller))


def _filters_are_own(frame: FrameType) -> bool:
    """Return whether some function on the stack uses ``catch_warnings``, which restores filters."""
    return any("catch_warnings" in x.f_code.co_names for x, _ in traceback.walk_stack(frame))


def require_no_clean_up(code: CodeType) -> None:
    """Raise if the user's `code` would go on running after the trace has been ended.

    Python drops a hook that raises, so what runs while that exception unwinds would go unwatched.
    """
    if code.co_name == "__enter__" or bytecode.catches_everything(code):
        cause = "it has a finally, a bare except or a context manager, which may have effects"
        place = Location(code.co_filename, code.co_firstlineno)
        raise Failure(cause, "Put that around the call.", [place])
