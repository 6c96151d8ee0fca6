import importlib

import numpy as np
import pytest
import torch
from support import assert_serves_new_calls

from xpcompile import xp_compile


class Library:
    """Makes arrays of one kind, and compiles functions for them."""

    def __init__(self, name, counter):
        self.name, self.counter = name, counter
        self.array = np.asarray if name == "numpy" else torch.tensor
        if name == "jax":
            jax = importlib.import_module("jax")
            jax.config.update("jax_enable_x64", True)
            self.array, self.counter = jax.numpy.asarray, None

    def normal(self, seed, size=12):
        return self.array(np.random.default_rng(seed).normal(size=size))

    def compile(self, fn, **options):
        if self.name == "jax":
            return xp_compile(fn, **{"strict": True} | options)
        if self.name == "numpy":
            options["numpy"] = "torch"
        return self.counter.compile(fn, **options)

    def check(self, fn, make_args, graphs=4):
        fast = self.compile(fn)
        assert_serves_new_calls(fast, make_args, self.counter, graphs)
        return fast


@pytest.fixture(params=["torch", "numpy", "jax"])
def library(request, tracer_only, counter):
    """Tensors, NumPy arrays through torch, and JAX arrays."""
    return Library(request.param, counter)
