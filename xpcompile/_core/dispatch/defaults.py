"""Passes the numbers among a function's defaults as arguments."""

import inspect
import operator

from xpcompile._core.function.job import Job
from xpcompile._core.ir.prologue import Serve
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.ownership import users_function


def with_defaults(job: Job, serve: Serve) -> Serve:
    """Return `serve`, with the numbers among the function's defaults passed as arguments.

    For a function with a loop, a limit or a tolerance is then an input of the first graph. So a
    later call that passes one needs no new graph.
    """
    fn, parameters = users_function(job.parameters.fn), job.parameters
    # JAX's options go by the arguments that a call has.
    if fn is not parameters.fn or fn is None or hasattr(fn, "__wrapped__") or job.options.jax:
        return serve
    numbers = {
        name: x.default
        for name, x in parameters.signature.parameters.items()
        if type(x.default) in (int, float) and x.kind is not inspect.Parameter.POSITIONAL_ONLY
    }
    if not numbers:
        return serve
    defaults, keywords = fn.__defaults__, list((fn.__kwdefaults__ or {}).values())
    names = parameters.names
    # For each number of positional arguments, the defaults that are left to pass.
    by_count = [
        {name: x for name, x in numbers.items() if name not in names[:count]}
        for count in range(len(names) + 1)
    ]

    def serve_with_defaults(args: Args, kwargs: Kwargs) -> object:
        now = fn.__kwdefaults__
        are_current = not now or all(map(operator.is_, now.values(), keywords))
        if are_current and fn.__defaults__ is defaults:
            kwargs = by_count[min(len(args), len(names))] | kwargs
        return serve(args, kwargs)

    return serve_with_defaults
