"""Compares Inductor with eager torch, through xpcompile, on every operator in torch's OpInfo list.

Each operator gets some of its samples in each dtype. A sample is varied at random in its layout,
its length and its values, and in what is fused before and after it. The seed fixes all of that.
"""

import argparse
import math
import multiprocessing
import multiprocessing.connection
import random
import sys
import time
import warnings
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map

import xpcompile

LENGTHS = (1, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 40, 63, 65, 129)
LAYOUTS = ("as given", "transposed", "sliced", "0-d")
SOURCES = ("input", "input", "fused", "fused", "fused", "arange", "full")
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128),
)
#: Their results are not defined, or not to the last element.
UNDEFINED = ("empty", "resize", "as_strided", "jiterator", "sparse")
#: Their differences are printed, but are no failure. The manual lists them.
KNOWN = {
    "grid_sampler_2d": "half precision is rounded in other places",
    "max_pool2d_with_indices_backward": "another NaN counts as the maximum",
    "special.legendre_polynomial_p": "for NaN, eager torch returns uninitialised memory",
    "_unsafe_masked_index": "it is private, and no trace has it",
    **{f"mvlgamma.mvlgamma_p_{p}": "half precision is rounded in other places" for p in (1, 3, 5)},
}
ELEMENTWISE = (UnaryUfuncInfo, BinaryUfuncInfo)
MAX_ELEMENTS, SECONDS = 5000, 300


class Case(NamedTuple):
    operands: tuple
    dtype: torch.dtype
    source: str = "input"
    layout: str = "as given"
    is_extreme: bool = False
    is_elementwise: bool = False

    def __str__(self):
        def brief(x):
            return list(x.shape) if isinstance(x, torch.Tensor) else x

        values = "extreme" if self.is_extreme else "usual"
        return (
            f"{self.dtype} {self.layout}, {self.source}, {values} {tree_map(brief, self.operands)}"
        )


def name_of(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".")


OPERATORS = {name_of(x): x for x in op_db if not any(word in name_of(x) for word in UNDEFINED)}


def device_type():
    return torch.get_default_device().type


def extremes(dtype):
    if dtype == torch.bool:
        return [False, True]
    if not (dtype.is_floating_point or dtype.is_complex):
        info = torch.iinfo(dtype)
        return [0, 1, info.max, info.max // 2 + 1, info.min, *([-1] if info.min else [])]
    info = torch.finfo(dtype)
    return [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, info.tiny, info.max**0.5, -1e4]


def varied(x, layout, length, is_extreme, rng):
    if x.ndim and length and x.shape[-1]:
        x = x.index_select(-1, torch.tensor(rng.choices(range(x.shape[-1]), k=length)))
    x = x.detach().clone(memory_format=torch.contiguous_format)
    if is_extreme and x.numel():
        flat, values = x.view(-1), extremes(x.dtype)
        for i in rng.sample(range(len(flat)), max(1, len(flat) // rng.choice((2, 20)))):
            flat[i] = rng.choice(values)
    if layout == "0-d" and x.numel():
        return x.flatten()[0].clone()
    if layout == "transposed" and x.ndim > 1:
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    return torch.stack([x, x], -1)[..., 1] if layout == "sliced" else x


def evaluate(op, dtype, source, operands):
    def produced(x):
        if not isinstance(x, torch.Tensor) or x.dtype != dtype or source == "input":
            return x
        if source == "arange":  # Inductor works such values out as it does indices.
            return (torch.arange(x.numel()) % 5 - 1).reshape(x.shape).to(dtype)
        if source == "full":
            return torch.full(x.shape, -3).to(dtype)
        return torch.where(x != x, x, x.clone())

    def consumed(y):  # Widening shows a result that has not been wrapped or rounded.
        is_real = isinstance(y, torch.Tensor) and not y.is_complex()
        return (y, y.double()) if is_real and source != "input" else y

    first, args, kwargs = tree_map(produced, operands)
    return tree_leaves(tree_map(consumed, op(first, *args, **kwargs)))


def cases_of(info, dtype, count, rng):
    torch.manual_seed(rng.randrange(2**32))
    samples = [(x.input, x.args, x.kwargs) for x in info.sample_inputs(device_type(), dtype)]
    samples = [x for x in samples if all(map(is_small, tree_leaves(x)))]
    for _ in range(4 * count if samples else 0):
        layout, source = rng.choice(LAYOUTS[: rng.choice((3, 4))]), rng.choice(SOURCES)
        length = rng.choice((0, rng.choice(LENGTHS)))
        is_extreme = source in ("input", "fused") and rng.random() < 0.5

        def vary(x, how=(layout, length, is_extreme)):
            return varied(x, *how, rng) if isinstance(x, torch.Tensor) and x.dtype == dtype else x

        operands = tree_map(vary, rng.choice(samples))
        case = Case(operands, dtype, source, layout, is_extreme, isinstance(info, ELEMENTWISE))
        if count and is_valid(info, case):
            count -= 1
            yield case


def is_small(x):
    return not isinstance(x, torch.Tensor) or (
        x.layout == torch.strided and x.numel() < MAX_ELEMENTS
    )


def is_valid(info, case):
    """Whether eager torch takes the case, without a warning, and gives tensors."""
    try:
        with warnings.catch_warnings(action="error"):
            results = evaluate(info.op, case.dtype, case.source, copied(case.operands))
    except Exception:
        return False
    return all(isinstance(y, torch.Tensor) and is_small(y) for y in results)


def copied(operands):
    def copy(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)

    return tree_map(lambda x: copy(x) if isinstance(x, torch.Tensor) else x, operands)


def difference(got, want, case):
    """What is wrong with a result, beyond rounding."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype} {list(got.shape)} for {want.dtype} {list(want.shape)}"
    wrong = got != want
    if want.is_floating_point() or want.is_complex():
        a, b = got.to(torch.cdouble), want.to(torch.cdouble)
        close = (a - b).abs() <= tolerance(want, case) * (b.abs() + scale(want, case))
        wrong &= ~(close & b.isfinite()) & ~(a.isnan() & b.isnan())
        if not case.is_elementwise:  # Infinities may meet in another order.
            wrong &= a.isfinite() | b.isfinite()
    if not wrong.any():
        return None
    return f"{got[wrong][0].item()} for {want[wrong][0].item()}, in {int(wrong.sum())} places"


def tolerance(want, case):
    computed_in = case.dtype if case.dtype.is_floating_point else torch.float32
    eps = max(torch.finfo(x).eps for x in (want.dtype, computed_in))
    return max(eps**0.75, 8 * eps)


def scale(want, case):
    """The size of what may have cancelled."""
    if case.is_elementwise:
        return 1
    tensors = [x for x in (want, *tree_leaves(case.operands)) if isinstance(x, torch.Tensor)]
    sizes = torch.cat([x.to(torch.cdouble).abs().flatten() for x in tensors])
    return max(sizes[sizes < math.inf].tolist(), default=0)


def run_together(op, cases):
    """For each case, its results from one graph. Raises `CompileError`."""
    how = [(case.dtype, case.source) for case in cases]

    def together(operands, tensor):
        return [evaluate(op, *each, x) for each, x in zip(how, operands, strict=True)]

    fast = xpcompile.xp_compile(together, strict=True)
    for _ in range(4):
        torch.default_generator.manual_seed(0)
        results = fast(copied([case.operands for case in cases]), torch.ones(1))
        if xpcompile.stats(fast).compiled_calls:
            return results
    raise xpcompile.CompileError("its graph does not hold for this data")


def check(op, cases):
    """Yields each case with "same", "plain", or what differs."""
    try:
        results = run_together(op, cases)
    except xpcompile.CompileError as error:
        dtypes = list(dict.fromkeys(case.dtype for case in cases))
        is_of_all = any(f"because it {x}" in str(error) for x in ("draws", "reads", "uses"))
        if len(dtypes) < 2 or is_of_all:
            yield from ((case, "plain") for case in cases)
            return
        for half in (dtypes[: len(dtypes) // 2], dtypes[len(dtypes) // 2 :]):
            yield from check(op, [case for case in cases if case.dtype in half])
        return
    for case, got in zip(cases, results, strict=True):
        wanted = evaluate(op, case.dtype, case.source, copied(case.operands))
        found = (difference(a, b, case) for a, b in zip(got, wanted, strict=True))
        yield case, next(filter(None, found), "same")


def sweep(name, seed, count, dtypes=DTYPES):
    """How many cases of an operator have come out the same and have run plain, and the others."""
    info, rng = OPERATORS[name], random.Random(f"{name} {seed}")
    dtypes = [x for x in dtypes if x in info.supported_dtypes(device_type())]
    with warnings.catch_warnings(action="ignore"):
        cases = [case for dtype in dtypes for case in cases_of(info, dtype, count, rng)]
        outcomes = list(check(info.op, cases)) if cases else []
    statuses = [status for _, status in outcomes]
    faults = [f"{case}: {x}" for case, x in outcomes if x not in ("same", "plain")]
    return statuses.count("same"), statuses.count("plain"), faults


def report(name, options):
    if options.device != "cpu":
        torch.set_default_device(options.device)
    same, plain, faults = sweep(name, options.seed, options.samples)
    lines = [f"{name}: {same} same, {plain} plain, {len(faults)} differ"]
    print("\n    ".join([*lines, *(fault[:300] for fault in faults)]), flush=True)
    sys.exit(bool(faults) and name not in KNOWN)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="by default, all")
    parser.add_argument("--pick", type=int, help="take only so many of them, at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--device", default="cpu", help="cpu, or an accelerator such as cuda")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # An accelerator does not survive a fork.
    processes = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
    if options.device == "cpu":  # This loads Inductor, once for all the children.
        run_together(torch.sin, [Case((torch.ones(9), (), {}), torch.float32)])
    # Each operator has a process of its own, since eager torch crashes on some extreme values.
    todo, running, failures = list(options.operators or OPERATORS)[::-1], {}, 0
    if options.pick:
        todo = random.Random(options.seed).sample(todo, options.pick)
    while todo or running:
        while todo and len(running) < options.jobs:
            name = todo.pop()
            child = processes.Process(target=report, args=(name, options))
            child.start()
            running[child] = name, time.monotonic() + SECONDS
        multiprocessing.connection.wait([child.sentinel for child in running], 5)
        for child, (name, deadline) in list(running.items()):
            if time.monotonic() > deadline:
                child.kill()
            if child.exitcode is not None:
                failures += child.exitcode != 0
                if child.exitcode < 0:
                    print(f"{name}: ended by signal {-child.exitcode}", flush=True)
                del running[child]
    sys.exit(f"{failures} operators differ." if failures else 0)


if __name__ == "__main__":
    main()
