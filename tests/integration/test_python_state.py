"""A read of Python's state is guarded, or else the call runs plain and says why.

A scenario yields a function with its arguments, changes something, and yields again.
"""

import array
import collections
import contextvars
import ctypes
import dataclasses
import decimal
import enum
import functools
import gc
import importlib
import io
import logging
import operator
import os
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_same, assert_served, plain, rand, slow

import xpcompile
from xpcompile import FallbackWarning

GUARDED, PLAIN = [], []


def guarded(scenario):
    GUARDED.append(scenario)


def runs_plain(cause):
    return lambda scenario: PLAIN.append(pytest.param(scenario, cause, id=scenario.__name__))


class Settings:
    def __init__(self, **values):
        vars(self).update(values)


def run(scenario, counter, monkeypatch):
    """Whether the last call of each round came from a graph, and the warnings."""
    compiled, served = {}, []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", FallbackWarning)
        for fn, *args in scenario(monkeypatch):
            fast = compiled.setdefault(fn, counter.compile(fn, strict=False))
            for _ in range(4):
                before, x = counter.runs, rand(4)
                assert_same(fast(x, *args), plain(fast, x, *args))
            served.append(counter.runs == before + 1)
    return served, " ".join(str(warning.message) for warning in seen)


@guarded
def variable_set_later(patch):
    patch.delenv("XPC_SCALE", raising=False)
    yield ((fn := lambda x: x * float(os.getenv("XPC_SCALE", "1"))),)
    patch.setenv("XPC_SCALE", "3")
    yield (fn,)


@guarded
def environment_listed(patch):
    yield ((fn := lambda x: x * (1 + sum(name.startswith("XPC_Q") for name in os.environ))),)
    patch.setenv("XPC_Q1", "1")
    yield (fn,)


@guarded
def attribute_of_a_tensor(patch):
    a, b, bare = rand(4), rand(4), rand(4)
    a.scale, b.scale = 2.0, 3.0
    for y in (bare, a, b, bare):
        yield scaled_by_attribute, y


def scaled_by_attribute(x, y):
    return x * y * getattr(y, "scale", 1.0)


@guarded
def objects_as_keys_and_members(patch):
    key, member = Settings(k=2.0), Settings(k=1.0)
    weights, members = {key: 1.0}, {member}
    yield ((fn := lambda x: sum(x * t.k for t in (*weights, *members))),)
    key.k = 3.0
    yield (fn,)
    member.k = 5.0
    yield (fn,)


@guarded
def equal_keys_of_another_type(patch):
    def fn(x, table):
        return [x.long() * k for k in table]

    for table in ({1: "a"}, {1.0: "a"}, frozenset([1]), frozenset([1.0])):
        yield fn, table


@guarded
def lookup_by_identity(patch):
    a, b = rand(4), rand(4)
    state = {a: {"momentum": rand(4)}, b: {"momentum": rand(4)}}
    yield (fn := lambda x, p: x * p - state[p]["momentum"]), a
    yield fn, b


@guarded
def lookup_that_has_missed(patch):
    known = Settings()
    gains = {known: 2.0}
    yield (fn := lambda x, owner: x * gains.get(owner, 5.0)), Settings()
    yield fn, known


@guarded
def objects_that_become_one(patch):
    a = Settings()
    yield (fn := lambda x, a, b: x * (2 if a is b else 3)), a, Settings()
    yield fn, a, a


@guarded
def views_of_a_dict(patch):
    table = {"k": 2.0}
    public, values = types.MappingProxyType(table), table.values()
    for fn in (lambda x: x * public["k"], lambda x: x * sum(values)):
        yield (fn,)
        table["k"] += 1
        yield (fn,)


@guarded
def long_table(patch):
    table = {str(i): float(i) for i in range(100)}
    yield ((fn := lambda x: x * table["7"] if x.isfinite().all() else x),)
    table["7"] = -1.0
    yield (fn,)


@guarded
def caches(patch):
    for maxsize in (None, 4):
        source = [2.0]
        setting = functools.lru_cache(maxsize)(lambda name, source=source: {name: source[0]})
        yield ((fn := lambda x, setting=setting: x * setting("k")["k"]),)
        source[0] = 3.0
        setting("another")
        yield (fn,)
        setting.cache_clear()
        yield (fn,)
        setting("k")["k"] = 7.0
        yield (fn,)


@guarded
def attributes_of_a_number(patch):
    class Quantity(float):
        pass

    def fn(x, q):
        return x * float(q) * q.to_si

    for value, to_si in ((1, 1.0), (1, 1000.0), (2, 1000.0)):
        q = Quantity(value)
        q.to_si = to_si
        yield fn, q


@guarded
def attribute_by_a_getter(patch):
    class Config:
        k = 2.0

    get = operator.attrgetter("k")
    yield ((fn := lambda x: x * get(Config)),)
    Config.k = 3.0
    yield (fn,)


@guarded
def attribute_of_a_base(patch):
    class Base:
        scale = 2.0

    class Child(Base):
        def apply(self, x):
            return x * super().scale

    yield ((fn := Child().apply),)
    Base.scale = 5.0
    yield (fn,)


@guarded
def attribute_of_a_function(patch):
    def fn(x):
        return x * getattr(fn, "gain", 1.0)

    yield (fn,)
    fn.gain = 2.0
    yield (fn,)


@guarded
def builtin_hidden_later(patch):
    yield ((fn := lambda x: abs(x)),)
    patch.setitem(globals(), "abs", lambda x: x * 7)
    yield (fn,)


@guarded
def attribute_added_later(patch):
    def catching(x, owner):
        try:
            return x * owner.GAIN
        except AttributeError:
            return x * 2

    for fn in (catching, lambda x, owner: x * getattr(owner, "GAIN", 2.0)):
        for owner in (types.ModuleType("config"), Settings(), type("Config", (), {})):
            yield fn, owner
            owner.GAIN = 4.0
            yield fn, owner


@guarded
def key_added_later(patch):
    settings = collections.ChainMap({}, {"k": 2.0})
    yield ((fn := lambda x: x * settings["k"]),)
    settings["k"] = 4.0
    yield (fn,)


@guarded
def order_of_keys(patch):
    recent = collections.OrderedDict(a=1.5, b=2.0)
    yield ((fn := lambda x: x * next(iter(recent.values()))),)
    recent.move_to_end("a")
    yield (fn,)


@guarded
def fields_in_c(patch):
    yield (fn := lambda x, window: x / window.maxlen), collections.deque(maxlen=2)
    yield fn, collections.deque(maxlen=3)
    taps = array.array("d", [2.0])
    yield ((fn := lambda x: x * taps[0]),)
    taps[0] = 3.0
    yield (fn,)


@guarded
def array_of_objects(patch):
    table = np.array([{"k": 2.0}], dtype=object)
    yield ((fn := lambda x: x * table[0]["k"]),)
    table[0]["k"] = 3.0
    yield (fn,)


@guarded
def value_of_an_enum(patch):
    unit = enum.Enum("Unit", {"KM": [1000.0]}).KM
    yield ((fn := lambda x: x * unit.value[0]),)
    unit.value[0] = 1.5
    yield (fn,)


@guarded
def module_replaced(patch):
    def fn(x):
        import xpc_settings

        return x * xpc_settings.GAIN

    for gain in (2.0, 4.0):
        patch.setitem(sys.modules, "xpc_settings", types.ModuleType("xpc_settings"))
        sys.modules["xpc_settings"].GAIN = gain
        yield (fn,)


@guarded
def module_imported_by_name(patch):
    def fn(x):
        return x * importlib.import_module("xpc_named").GAIN if x.isfinite().all() else x

    patch.setitem(sys.modules, "xpc_named", types.ModuleType("xpc_named"))
    for sys.modules["xpc_named"].GAIN in (2.0, 4.0):
        yield (fn,)


@guarded
def settings_of_libraries(patch):
    yield ((fn := lambda x: x * np.get_printoptions()["precision"]),)
    with np.printoptions(precision=3):
        yield (fn,)
    yield ((fn := lambda x: x * float(decimal.Decimal(1) / 3)),)
    with decimal.localcontext(prec=2):
        yield (fn,)


@guarded
def context_variable(patch):
    gain = contextvars.ContextVar("gain", default=2.0)
    yield ((fn := lambda x: x * gain.get()),)
    gain.set(3.0)
    yield (fn,)


@guarded
def ordinary_settings(patch):
    @dataclasses.dataclass(slots=True)
    class Options:
        gain: float
        lock: object
        shape: types.SimpleNamespace

    def fn(x, options):
        with options.lock:
            return x * options.gain + options.shape.offset

    options = Options(2.0, threading.Lock(), types.SimpleNamespace(offset=1))
    yield fn, options
    options.shape.offset = 5
    yield fn, options


@guarded
def level_of_a_logger(patch):
    logger = logging.Logger("quiet", logging.ERROR)
    yield (fn := lambda x: x * logger.level,)
    logger.setLevel(logging.DEBUG)
    yield (fn,)


@guarded
def settings_that_answer_to_any_name(patch):
    def fn(x, settings):
        return x * settings.k

    for lookup in (dict.get, dict.__getitem__):
        settings = type("Dotted", (dict,), {"__getattr__": lookup})(k=2.0)
        yield fn, settings
        settings["k"] = 3.0
        yield fn, settings


@guarded
def order_of_a_set(patch):
    yield (lambda x, items: x[list(set(items))]), [3, 1, 2, 1]


@runs_plain("uses a file")
def file_read_by_numpy(patch):
    yield (lambda x: x * int(np.fromfile(__file__, np.uint8, 1)[0]),)


@runs_plain("globals")
def global_by_name(patch):
    def fn(x, name):
        return globals()["kernel_" + name](x)

    for gain in (2, 3):
        patch.setitem(globals(), "kernel_a", lambda x, gain=gain: x * gain)
        yield fn, "a"


def closure_in_a_logger(patch):
    """Returns a function that fetches and calls it, and one that changes its variable."""
    name = "a"

    def rename():
        nonlocal name
        name = "b"

    logger = logging.getLogger("xpc.closure")
    patch.setattr(logger, "scale", lambda x: x * (2 if name == "a" else 3), raising=False)
    return (lambda x: logging.getLogger("xpc.closure").scale(x)), rename


@guarded
def closure_that_only_a_library_holds(patch):
    fn, rename = closure_in_a_logger(patch)
    yield (fn,)
    rename()
    yield (fn,)


@guarded
def closure_with_the_code_of_a_known_one(patch):
    closure_in_a_logger(patch)
    known = logging.getLogger("xpc.closure").scale
    fetched, rename = closure_in_a_logger(patch)
    yield ((fn := lambda x: fetched(known(x))),)
    rename()
    yield (fn,)


class Stream(io.StringIO):
    pass


LOGGER, STREAM = logging.getLogger("xpc.global"), Stream()


def attribute_that_comes_and_changes(patch, fetch):
    yield ((fn := lambda x: x * (fetch().factor if hasattr(fetch(), "factor") else 1)),)
    for factor in (2, 3):
        patch.setattr(fetch(), "factor", factor, raising=False)
        yield (fn,)


@guarded
def attribute_of_a_logger(patch):
    return attribute_that_comes_and_changes(patch, lambda: LOGGER)


@guarded
def attribute_of_a_fetched_logger(patch):
    return attribute_that_comes_and_changes(patch, lambda: logging.getLogger("xpc.fetched"))


@guarded
def attribute_of_the_root_logger(patch):
    return attribute_that_comes_and_changes(patch, lambda: logging.root)


@guarded
def attribute_of_a_stream(patch):
    return attribute_that_comes_and_changes(patch, lambda: STREAM)


@guarded
def level_of_a_fetched_logger(patch):
    yield ((fn := lambda x: x * (1 + logging.getLogger("xpc.level").level)),)
    patch.setattr(logging.getLogger("xpc.level"), "level", 3)
    yield (fn,)


@guarded
def name_of_a_level(patch):
    yield ((fn := lambda x: x * len(logging.getLevelName(7))),)
    patch.setitem(logging._levelToName, 7, "FINE")
    yield (fn,)


@runs_plain("gc.freeze")
def closure_that_is_frozen(patch):
    fn, rename = closure_in_a_logger(patch)
    gc.freeze()
    try:
        yield (fn,)
        rename()
        yield (fn,)
    finally:
        gc.unfreeze()


@runs_plain("builtins.id")
def lookup_by_address(patch):
    a, b = rand(4), rand(4)
    gains = {id(a): 2.0, id(b): 3.0}
    yield (fn := lambda x, p: x * gains[id(p)]), a
    yield fn, b


@runs_plain("builtins.eval")
def evaluated_text(patch):
    for gain in (2, 3):
        patch.setitem(globals(), "XPC_GAIN", gain)
        yield (evaluating,)


def evaluating(x):
    return x * eval("XPC_" + str(x.ndim).replace("1", "GAIN"))


@runs_plain("is_leaf")
def history_of_a_tensor(patch):
    leaf = rand(4).requires_grad_()
    yield (fn := lambda x, y: x * (2 if y.is_leaf else 3)), leaf
    yield fn, leaf * 1


@runs_plain("cannot be guarded")
def memory_in_c(patch):
    buffer = bytearray(b"\2")
    view, pointer = memoryview(buffer), ctypes.pointer(ctypes.c_double(2))
    for fn in (lambda x: x * view[0], lambda x: x * pointer[0]):
        yield (fn,)
        buffer[0] += 1
        pointer[0] += 1
        yield (fn,)


@runs_plain("shares memory")
def array_changed_under_a_tensor(patch):
    def fn(x):
        a = np.zeros(4)
        t = torch.asarray(a)
        a[0] = 5
        return x + t

    yield (fn,)


@runs_plain("shares memory")
def array_filled_through_a_tensor(patch):
    def fn(x):
        out = np.zeros(4)
        torch.asarray(out).add_(x)
        return out

    yield (fn,)


@pytest.mark.parametrize("scenario", GUARDED)
def test_guarded(scenario, route, counter, monkeypatch):
    served, messages = run(scenario, counter, monkeypatch)
    if route == "trace":  # Dynamo refuses some. `run` has compared each answer all the same.
        assert (served, messages) == ([True] * len(served), "")
    else:
        assert all(served) or "runs plain" in messages


@pytest.mark.parametrize(("scenario", "cause"), PLAIN)
def test_plain(scenario, cause, route, counter, monkeypatch):
    served, messages = run(scenario, counter, monkeypatch)
    assert not any(served) and (cause if route == "trace" else "runs plain") in messages


@pytest.fixture
def lenient(route, counter):
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        yield functools.partial(counter.compile, strict=False)


def test_numpys_error_state(lenient):
    fn = lenient(lambda x: x * float(np.exp(np.float64(-1000))))
    assert [fn(torch.ones(1)).item() for _ in range(4)] == [0] * 4
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        fn(torch.ones(1))


def test_identity_of_the_thread(lenient):
    gains = {threading.get_ident(): 2.0}
    fn = lenient(lambda x: x * gains.get(threading.get_ident(), 1.0))
    assert [fn(torch.ones(1)).item() for _ in range(4)] == [2] * 4
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fn, torch.ones(1)).result().item() == 1


def test_writes_are_not_dropped(lenient):
    calls, table = contextvars.ContextVar("calls", default=0), dict.fromkeys(range(99), 0)
    taps = array.array("i", [0])

    def mark(x):
        x.seen = True

    def count(x):
        calls.set(calls.get() + 1)

    def tally(x):
        table[3] += 1

    def tap(x):
        taps[0] += 1

    def own(x):
        own.calls = getattr(own, "calls", 0) + 1

    tensors = [rand(2) for _ in range(5)]
    for write in (mark, count, tally, tap, own):
        fast = lenient(lambda x, write=write: (write(x), x + 1))
        for x in tensors:
            fast(x)
    assert all(x.seen for x in tensors)
    assert (calls.get(), table[3], taps[0], own.calls) == (5, 5, 5, 5)


def test_memory_of_a_numpy_argument(lenient):
    share = lenient(lambda x, a: (x + 1, torch.as_tensor(a), a[1:]))
    store = lenient(lambda x, a: torch.from_numpy(a).copy_(x) * 1)
    a, ones = np.ones(4), torch.ones(4, dtype=torch.float64)
    for _ in range(5):
        _, tensor, view = share(ones, a)
        assert np.shares_memory(tensor.numpy(), a) and np.shares_memory(view, a)
        store(ones, a)
    store(2 * ones, a)
    assert a.tolist() == [2] * 4


def test_a_change_through_data_is_hidden_from_autograd(lenient):
    clip = lenient(lambda w: w.data.mul_(2))
    for _ in range(4):
        w = torch.ones(2, requires_grad=True)
        loss = (w * w).sum()
        clip(w)
        loss.backward()
        assert w.grad.tolist() == [4, 4]


def test_a_returned_function_keeps_its_attributes(tracer_only, counter):
    def make(x):
        y = 2 * x if x.isfinite().all() else x

        def model(z):
            return z + y

        model.offset, model.__doc__ = y, "Shifts."
        return model

    fast = counter.compile(make)
    for _ in range(4):
        model = fast(x := rand(3))
        assert_same((model.offset, model.__doc__, model(x)), (2 * x, "Shifts.", 3 * x))
    assert counter.runs == 2


def test_each_result_has_a_backward_pass_of_its_own(route, counter):
    fast = counter.compile(lambda x: ((x * x).sum(), (3 * x).sum()))
    for _ in range(4):
        x = rand(3).requires_grad_()
        a, b = fast(x)
        a.backward()
        b.backward()
        assert_same(x.grad, 2 * x.detach() + 3)
        with pytest.raises(RuntimeError, match="second time"):
            a.backward()
    assert counter.runs >= 2


def test_a_fixed_offset_in_the_storage(lenient):
    fast, base = lenient(lambda x: x.as_strided((2,), (1,), 0) * 1.5), torch.arange(10.0)
    assert [fast(base[i : i + 4]).tolist() for i in (0, 0, 0, 0, 3)] == [[0, 1.5]] * 5


def test_a_numpy_float_stays_one(lenient):
    fast = lenient(lambda x, s: (x * (2 if isinstance(s, float) else 3), s))
    for _ in range(4):
        assert_same(fast(torch.ones(1), np.float64(0.5)), (torch.full((1,), 2.0), np.float64(0.5)))


@pytest.mark.parametrize(
    ("fn", "numbers"),
    [
        (lambda x, t: x * (t % 1), (0.5, 0.25)),
        (lambda x, t: x * 2 if t % 1 == 0 else x, (0.5, 0.25)),
        (lambda x, n: x * 2 if n / 2 % 1 == 0 else x, (2, 3)),
        (lambda x, t: x * int(t // 0.1), (0.5, 0.25, 2.5)),
        (lambda x, t: x.long() * max(t, 1), (0.5, 0.25)),
        (lambda x, t: (x + 1, f"{t:.1f}"), (0.5, 0.25)),
        (lambda x, n: (x + 1, f"{n}"), (2, 3)),
        (lambda x, n: (x + 1, f"n = {n}", str(n)), (2, 3)),
        (lambda x, t: (x + 1, f"t = {t}"), (0.5, 0.25)),
        (lambda x, t: 1 / (x * round(t, 1)), (0.5, 0.25, -0.0)),
        (lambda x, n: x * round(n, -1), (12, 26, 37)),
    ],
)
def test_pythons_arithmetic_on_a_number_that_changes(fn, numbers, counter, tracer_only):
    fast = counter.compile(fn)
    for number in numbers:
        for _ in range(5):
            assert_same(fast(x := rand(3), number), fn(x, number))
        assert_served(fast, rand(3), number)


def test_a_returned_generator(lenient):
    assert isinstance(lenient(lambda x: (x * k for k in (1, 2)))(rand(2)), types.GeneratorType)


def test_a_helper_module_is_held_to_the_same_rules(lenient, tmp_path, monkeypatch):
    (tmp_path / "xpc_helper.py").write_text("GAINS = {}\ndef gain(p): return GAINS[id(p)]")
    monkeypatch.syspath_prepend(tmp_path)
    helper, a, b = importlib.import_module("xpc_helper"), torch.ones(1), torch.ones(1)
    helper.GAINS |= {id(a): 2, id(b): 3}
    fast = lenient(lambda x: x * helper.gain(x))
    assert [fast(x).item() for x in (a, a, a, a, b)] == [2, 2, 2, 2, 3]


def test_a_read_in_a_line_of_two_statements(lenient):
    """From Python 3.13 on, one instruction stores `v` and loads `x`."""

    def fn(x):
        v = x.sum().item(); z = x  # noqa: E702  # fmt: skip
        return z, x * v, v

    fast = lenient(fn)
    for x in [torch.ones(2)] * 4 + [2 * torch.ones(2)]:
        assert_same(fast(x), fn(x))


def test_unknown_bytecode_runs_plain(tracer_only, counter, monkeypatch):
    opcodes = importlib.import_module("xpcompile._core.util.opcodes")
    monkeypatch.setattr(opcodes, "_KNOWN", opcodes._KNOWN - {"UNARY_INVERT"})
    fast = counter.compile(lambda x: ~(x > 0), strict=False)
    with pytest.warns(FallbackWarning, match="bytecode UNARY_INVERT"):
        assert [fast(torch.ones(1)).item() for _ in range(4)] == [False] * 4
    assert counter.runs == 0


@pytest.mark.parametrize("size", [slow(20_000), 100_000])
def test_a_call_that_raises_is_not_studied_again(size, counter, monkeypatch):
    def fn(x, table):
        raise KeyError("missing")

    walks, state = [], importlib.import_module("xpcompile._core.state.walk").PythonState
    add = state.add_call
    monkeypatch.setattr(state, "add_call", lambda *args: (walks.append(1), add(*args)))
    fast, table = counter.compile(fn), {i: [i] for i in range(size)}
    for _ in range(6):
        with pytest.raises(KeyError):
            fast(torch.ones(1), table)
    assert len(walks) <= 1 and xpcompile.stats(fast).compiles == 0
