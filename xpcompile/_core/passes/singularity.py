"""Leaves a call to the plain function if it factorises a matrix that is singular to rounding.

The last bits of such a matrix decide between an exception and a "solution" of 1e16.
"""

import torch
from torch import Tensor

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.blocks import Graph, Node, Value, values_in
from xpcompile._core.ir.operators import is_operator, quick_sum
from xpcompile._core.passes.tracing import map_nodes, trace_beside
from xpcompile._core.util.aliases import Function

_FEW_ULPS = 64


def expect_regular_matrices(graph: Graph) -> Graph:
    """Add a check after each ``cholesky``, ``inv`` and ``solve``.

    An input of the graph needs none, since it goes to the same kernel as in the plain call.
    """

    def checked(node: Node) -> list[Node]:
        if not is_operator(node.op) or (found := _factorisation(node)) is None:
            return [node]
        rule, values = found
        is_input = values[1].base in graph.block.params
        return [node] if is_input else [node, *trace_beside(rule, *values)]

    return map_nodes(graph, checked)


def _factorisation(node: Node) -> tuple[Function, list[Value]] | None:
    """Return the check for a node that factorises a matrix, or ``None`` for any other node.

    It comes with its arguments: the first result, the matrix and any right side.
    """
    if node.op is torch_ops.numpy_kernel:
        name, operands = node.args[0].partition("(")[0].rpartition(".")[2], node.args[-1]
    else:
        name = node.op.overloadpacket.__name__.strip("_").removeprefix("linalg_")
        name, operands = name.removesuffix("_ex"), list(values_in(node.args))
    if name not in ("cholesky", "inv", "solve"):
        return None
    rule: Function = _expect_pivots if name == "cholesky" else _expect_bounded
    if name == "solve" and node.op is torch_ops.numpy_kernel:
        rule = _expect_regular
    return rule, [next(values_in(node.result)), *operands]


def _expect_pivots(factor: Tensor, matrix: Tensor) -> None:
    """Expect each pivot of a Cholesky factor to be larger than a rounding error."""
    roots, diagonal = (x.detach().diagonal(dim1=-2, dim2=-1).abs() for x in (factor, matrix))
    torch_ops.expect((roots * roots >= _FEW_ULPS * torch.finfo(matrix.dtype).eps * diagonal).all())


def _expect_bounded(solution: Tensor, *system: Tensor) -> None:
    """Expect ``|x| * |a| * eps <= |b|`` of the solution of ``a @ x = b``.

    The norm is the sum of the absolute values. For an inverse, ``|b|`` is taken as 1.
    """
    x, a, *b = (quick_sum(y.detach().abs()) for y in (solution, *system))
    torch_ops.expect(~(x * a * torch.finfo(solution.dtype).eps > (b[0] if b else 1)))


def _expect_regular(solution: Tensor, matrix: Tensor, right: Tensor) -> None:
    """Solve for an arbitrary right side too, and expect that solution to be bounded.

    A singular system may have small solutions, but hardly for such a right side.
    """
    probe = torch.arange(2, matrix.shape[-1] + 2, dtype=torch.float64).sqrt().to(matrix.dtype)
    found = torch_ops.numpy_kernel(
        "numpy.linalg.solve(a0, a1)", "", probe.dtype, matrix.shape[:-1], [matrix, probe]
    )
    _expect_bounded(found * _FEW_ULPS, matrix, probe.expand(found.shape))
