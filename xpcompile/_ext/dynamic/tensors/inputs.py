"""The tensors that the prologue makes of dynamic numbers."""

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.operators import aten
from xpcompile._ext.dynamic.inputs import PrologueInputs


def _pack(*numbers: float) -> Tensor:
    return torch.from_numpy(np.array(numbers, np.float64))


def _empty(length: int) -> Tensor:
    return torch.empty(length, 0, device="cpu")


class TensorInputs(PrologueInputs):
    """Makes tensors on the CPU, whatever the device of the data."""

    _pack, _empty = staticmethod(_pack), staticmethod(_empty)

    def _item(self, packed: Value, index: int) -> Value:
        return self._tracer.compute(aten.select.int, packed, 0, index)
