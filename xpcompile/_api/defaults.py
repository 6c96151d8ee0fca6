"""Passes the numbers among a function's defaults as arguments, if the function has a loop.

A limit or a tolerance is then an input of the first graph, and giving one compiles nothing.
"""

import inspect
import operator

from xpcompile._core.function.job import Job
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.ownership import users_function
from xpcompile._ext.loops.prospects import may_loop


def with_defaults(job: Job, run: Function) -> Function:
    """`run`, as for `Compiler.run`, or a function around it."""
    fn, parameters = users_function(job.parameters.fn), job.parameters
    # JAX's options go by the arguments that a call has.
    if fn is not parameters.fn or fn is None or hasattr(fn, "__wrapped__") or job.options.jax:
        return run
    numbers = {
        name: x.default
        for name, x in parameters.signature.parameters.items()
        if type(x.default) in (int, float) and x.kind is not inspect.Parameter.POSITIONAL_ONLY
    }
    if not numbers or not may_loop(fn):
        return run
    defaults, keywords = fn.__defaults__, list((fn.__kwdefaults__ or {}).values())
    names = parameters.names
    by_count = [
        {name: x for name, x in numbers.items() if name not in names[:count]}
        for count in range(len(names) + 1)
    ]

    def run_with_defaults(args: Args, kwargs: Kwargs) -> object:
        now = fn.__kwdefaults__
        are_current = not now or all(map(operator.is_, now.values(), keywords))
        if are_current and fn.__defaults__ is defaults:
            kwargs = by_count[min(len(args), len(names))] | kwargs
        return run(args, kwargs)

    return run_with_defaults
