"""Kernels that Inductor has built in the worker, as the calling process loads and runs them."""

import psutil
import pytest
import torch
from support import assert_same, assert_served, auto, rand, slow, warm_in_background

pytestmark = pytest.mark.usefixtures("cache", "untimed")


def served(fn, *args):
    """Return `fn` as the worker has compiled it with Inductor."""
    compiled = auto(fn, "inductor")
    warm_in_background(compiled, *args)
    assert_served(compiled, *args)
    return compiled


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, bias: x.sin() + bias,
        slow(lambda x, bias: (x + bias, x.cos())),
        slow(lambda x, bias: bias.clone()),
        slow(lambda x, bias: (x * 1, bias * 1)),
    ],
)
def test_gradient_that_needs_no_operation(fn):
    x, bias, grad = rand(3), rand(3).requires_grad_(), rand(3)

    def gradient(result):
        results = result if isinstance(result, tuple) else [result]
        return torch.autograd.grad([y for y in results if y.requires_grad], bias, grad)

    assert_same(gradient(assert_served(served(fn, x, bias), x, bias)), gradient(fn(x, bias)))


def test_a_kernel_is_mapped_once_for_all_functions():
    def libraries_after_a_new_function():
        served(lambda x: x.sin() + 1, rand(3))
        return {x.path for x in psutil.Process().memory_maps() if "kernel.so" in x.path}

    assert libraries_after_a_new_function() == libraries_after_a_new_function()
