"""The graphs of one function under ``when="auto"``: loaded, on disk, or on order."""

import functools
import os
from collections.abc import Mapping

from xpcompile._core import interrupts
from xpcompile._core.errors import NeedsFirst, Obstacle, summary
from xpcompile._core.job import Job
from xpcompile._core.ledger import logger
from xpcompile._core.store import Store
from xpcompile._torch import compat
from xpcompile._torch.executors.options import STORABLE_BACKENDS, TorchOptions
from xpcompile._torch.frontends.record.fitting import REFUSED, open_axes
from xpcompile._torch.frontends.record.route import Confirmed
from xpcompile._torch.worker import blueprint, interpreter, toolchain
from xpcompile._torch.worker.order import Order, load
from xpcompile._torch.worker.stored import StoredGraph


class Catalogue:
    def __init__(self, job: Job, options: TorchOptions) -> None:
        self._ledger, self._options = job.ledger, options
        #: By `blueprint.family_name`.
        self._families: dict[str, list[Order]] = {}
        #: The names of the entries of the cache whose kernels could not be loaded here.
        self._unloadable: set[str] = set()

    def order(self, confirmed: Confirmed) -> Order:
        """The graph for a recording, or one on order that may fit. Raises an `Obstacle`."""
        interpreter.require_support()
        recording, options, environ = confirmed.recording, self._options, os.environ.copy()
        chosen = options.backend, options.keywords, toolchain.variables(environ)
        name = blueprint.family_name(confirmed.structure, recording.layouts, chosen)
        family = self._families.setdefault(name, [])
        for lost in [x for x in family if not x.is_pending and x.outcome is None]:
            family.remove(lost)
            self._ledger.graphs -= 1
            self._ledger.take_back()
        if order := next((x for x in family if _may_fit(x, confirmed)), None):
            return order
        compiler = toolchain.compiler(environ)
        own_name = blueprint.graph_name(name, recording.layouts, compiler)
        for known in family:
            if known.name == own_name or isinstance(known.outcome, Obstacle):
                known.graph()  # If its compile has failed, this says why.
                raise Obstacle(REFUSED)
        self._ledger.require_room()
        order = self._find_on_disk(confirmed, name, own_name, compiler)
        if order is None:
            order = Order(own_name, skips_cache=own_name in self._unloadable)
            self._place(order, confirmed, environ)
        family.append(order)
        self._ledger.graphs += 1
        return order

    def load(self, confirmed: Confirmed) -> Order:
        """Return the `order`, with its kernels loaded unless it is pending.

        An entry of the cache that cannot be loaded is built again. Raises an `Obstacle`.
        """
        while not (order := self.order(confirmed)).is_pending:
            try:
                _ = order.graph().program
                break
            except Obstacle:
                if not (order.is_from_cache and isinstance(order.outcome, StoredGraph)):
                    raise
            logger.info("cannot load the graph of %s from the cache", self._ledger.name)
            self._unloadable.add(order.name)
            Store().discard(order.name)
            for family in self._families.values():
                family[:] = [x for x in family if x is not order]
            self._ledger.graphs -= 1
        return order

    def refuse(self, name: str, obstacle: Obstacle) -> None:
        for order in self._orders():
            if order.name == name:
                order.outcome = obstacle

    def import_what_is_needed(self) -> None:
        if any(order.needs_inductor for order in self._orders()):
            compat.load_inductor()

    def _orders(self) -> list[Order]:
        return [order for family in list(self._families.values()) for order in family]

    def _find_on_disk(
        self, confirmed: Confirmed, family: str, own_name: str, compiler: str
    ) -> Order | None:
        store = Store()
        if not store.is_private():
            _say_unsafe(str(store.root))
        # A machine without a compiler takes the graphs that any compiler has built.
        others = store.names(family) if open_axes(confirmed.recording) or not compiler else []
        tried = {order.name for order in self._families[family]} | self._unloadable
        for name in (own_name, *(x for x in others if x.endswith(compiler))):
            graph = None if name in tried else load(store.read(name))
            if graph is not None and graph.fitting.fits(confirmed.recording):
                logger.info("found a graph of %s in the cache", self._ledger.name)
                order = Order(name)
                order.outcome, order.is_from_cache = graph, True
                return order
        return None

    def _place(self, order: Order, confirmed: Confirmed, environ: Mapping[str, str]) -> None:
        from xpcompile._torch.worker import courier, pickling  # A full cache needs neither.

        recording, backend = confirmed.recording, self._options.backend
        if not isinstance(backend, str) or backend not in STORABLE_BACKENDS:
            raise NeedsFirst("the worker cannot hand back what its backend makes")
        parts = recording.graph, recording.layouts, recording.guards.settings, open_axes(recording)
        wanted = blueprint.Blueprint(
            *parts, backend, self._options.keywords, blueprint.environment()
        )
        try:
            data = pickling.dumps(wanted)
        except Exception as error:  # An option's own pickling hooks may raise anything.
            interrupts.reraise(error)
            raise NeedsFirst(f"it cannot be sent to the worker ({summary(error)})") from None
        try:
            self._ledger.hand_over(confirmed.arguments, confirmed.novelty)
            courier.place(order, data, environ, Store(), self._report)
        except RuntimeError as error:  # No thread can be started while Python shuts down.
            raise NeedsFirst(f"it cannot be sent to the worker ({error})") from None

    def _report(self, seconds: float | None, has_failed: bool) -> None:
        if seconds is None:
            self._ledger.take_back()
        else:
            self._ledger.finish(seconds, has_failed=has_failed)


def _may_fit(order: Order, confirmed: Confirmed) -> bool:
    graph = order.outcome
    is_there = isinstance(graph, StoredGraph) and graph.fitting.fits(confirmed.recording)
    return order.is_pending or is_there


@functools.cache
def _say_unsafe(folder: str) -> None:
    logger.warning("The cache in %s is not used, because others can write to it.", folder)
