"""How a call is traced, and the one function that says what to try after a failure."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from types import CodeType
from typing import NamedTuple

from xpcompile._core.ir.numbers import DATA, Position
from xpcompile._core.util.errors import Failure, Hint, Suspects

#: No more loops than this are unrolled to get past failures.
_MAX_UNROLLED = 8
#: How often a rewritten loop may differ from the real call, as rounding may add an iteration.
_MAX_OTHER_RESULTS = 2


@dataclass(frozen=True)
class Config:
    """How to trace a call. For a feature, ``None`` means not yet needed, and ``False`` given up."""

    #: The sizes and numbers that have differed between calls.
    varying: frozenset[Position] = frozenset()
    #: The sizes and numbers that have to stay constants all the same.
    static: frozenset[Position] = frozenset()
    #: Whether numbers that Python reads from arrays stay in the graph. A constant is quicker.
    reads: bool | None = None
    #: Whether Python's loops and branches are rewritten into those of the graph.
    loops: bool | None = None
    #: Whether `loops` has anything of the user's to rewrite.
    is_rewritable: bool = True
    #: The functions of libraries that `loops` rewrites too, and whether more may be added.
    rewritten: frozenset[CodeType] = frozenset()
    rewrites_libraries: bool = True
    #: These two apply with `loops`: the loops that are unrolled, and whether every number among the
    #: arguments is dynamic.
    unrolled: frozenset[Hashable] = frozenset()
    all_numbers: bool = True
    #: Whether a retrace may leave out most of a long loop, or of an operation on a large array.
    #: Its result is then made up, and only a validation can check the graph.
    cuts_short: bool = True
    #: The arguments that calls change in place, of which a retrace needs copies.
    copied: frozenset[int] = frozenset()
    #: For NumPy input: whether captured arrays are inputs, and the kinds of value that are treated
    #: otherwise than usual.
    captured: bool = True
    conversions: frozenset[str] = frozenset()
    #: Whether Dynamo reads the source instead. It is ``False`` unless the caller waits.
    dynamo: bool | None = False
    #: How many calls in a row have had a failure that may not recur.
    doubts: int = 0

    @property
    def dynamic(self) -> frozenset[Position]:
        """The sizes and numbers that the graph is to take as inputs."""
        return self.varying - self.static

    def may_rewrite(self, functions: frozenset[CodeType]) -> bool:
        """Return whether some of these functions of libraries are yet to be tried rewritten."""
        return self.rewrites_libraries and not functions <= self.rewritten

    def for_other_calls(self) -> "Config":
        """Return the part of this config that applies to the function's other signatures too."""
        return replace(
            _most_general(self),
            varying=frozenset(),
            reads=self.reads,
            loops=self.loops or None,
            dynamo=False,
        )


class Retry(NamedTuple):
    """What to try next."""

    config: Config
    #: Whether to try it on the same call. Otherwise that runs plain, and the next one tries.
    is_at_once: bool = True


def next_config(config: Config, failure: Failure) -> Retry | None:
    """Return what to try after `config` has met `failure`, or ``None`` to stay plain for good.

    Each retry on the same call gives something up, or switches on what was ``None``. So a series of
    them ends.
    """
    hint, suspects = failure.hint, failure.suspects
    if config.dynamo or hint in (Hint.OUTAGE, Hint.NO_ROOM, Hint.FINAL):
        return None

    # The failure asks for a feature.
    if config.may_rewrite(suspects.functions) and hint is not Hint.OUT_OF_TIME:
        return Retry(replace(config, loops=True, rewritten=config.rewritten | suspects.functions))
    if hint is Hint.CONTROL_FLOW and config.loops is None and config.is_rewritable:
        return Retry(replace(config, loops=True))
    if hint is Hint.READS_DATA and config.reads is None and not config.loops:
        return Retry(replace(config, reads=True))

    # Made-up values may be to blame, if nothing else is.
    is_explained = (
        hint is Hint.OUT_OF_TIME or suspects.arguments or suspects.positions - config.static
    )
    if suspects.cut_short and config.cuts_short and not is_explained:
        return Retry(replace(config, cuts_short=False))

    # The failure may be this call's alone.
    if hint in (Hint.OUT_OF_TIME, Hint.OTHER_CALL):
        copied, conversions = config.copied | suspects.arguments, _conversions(config, suspects)
        return Retry(replace(config, copied=copied, conversions=conversions), is_at_once=False)
    is_rounding = hint is Hint.OTHER_RESULT and config.loops and config.doubts < _MAX_OTHER_RESULTS
    if is_rounding or (hint is Hint.CHANGES_STATE and not config.doubts):
        return Retry(replace(config, doubts=config.doubts + 1), is_at_once=False)

    # A feature may be to blame, unless the function as such is.
    if hint not in (Hint.CHANGES_STATE, Hint.NEEDS_WAITING):
        if less := _less_general(config, failure):
            return Retry(less)
        if retry := _with_other_inputs(config, suspects):
            return retry

    # Dynamo is the last resort. It would not help if the backend has failed.
    if config.dynamo is None and hint is not Hint.BACKEND:
        return Retry(replace(config, dynamo=True))
    return None


def _less_general(config: Config, failure: Failure) -> Config | None:
    """Give up the feature that is most likely to be at fault, if any is left."""
    positions, loops = failure.suspects.positions, failure.suspects.loops
    if not positions <= config.static:
        reads = False if DATA in positions else config.reads
        return replace(config, static=config.static | positions, reads=reads)
    if failure.hint is Hint.UNSTABLE:  # Only the sizes may have made two traces differ.
        return replace(config, static=config.varying) if config.dynamic else None
    if config.loops:
        if not loops <= config.unrolled and len(config.unrolled) < _MAX_UNROLLED:
            return replace(config, unrolled=config.unrolled | loops)
        # After a failure of the backend, each further try would cost a compile.
        if (config.dynamic or config.all_numbers) and failure.hint is not Hint.BACKEND:
            return replace(config, static=config.varying, all_numbers=False, unrolled=frozenset())
        # The user's own loops may do without the library's, which then become host calls.
        has_others = config.is_rewritable and bool(config.rewritten)
        fresh = replace(_most_general(config), reads=config.reads, rewritten=frozenset())
        return replace(fresh, loops=has_others, rewrites_libraries=False)
    if config.dynamic:
        return replace(config, static=config.varying)
    return replace(config, reads=False) if config.reads else None


def _with_other_inputs(config: Config, suspects: Suspects) -> Retry | None:
    """Change which parts of a NumPy call are inputs, and try all features again."""
    fresh = replace(_most_general(config), captured=True)
    if suspects.captured and config.captured:
        return Retry(replace(fresh, captured=False))
    if (conversions := _conversions(config, suspects)) != config.conversions:
        return Retry(replace(fresh, conversions=conversions), is_at_once=False)
    return None


def _most_general(config: Config) -> Config:
    """Take back all that `_less_general` may have given up."""
    return replace(
        config,
        static=frozenset(),
        reads=config.reads or None,
        loops=None
        if config.loops is None or not (config.is_rewritable or config.rewritten)
        else True,
        rewrites_libraries=True,
        unrolled=frozenset(),
        all_numbers=True,
        doubts=0,
    )


def _conversions(config: Config, suspects: Suspects) -> frozenset[str]:
    return config.conversions | set(filter(None, [suspects.conversion]))
