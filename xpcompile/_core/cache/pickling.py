"""Pickles a graph for another process."""

import io
import pickle
import pkgutil
from typing import Any

import torch

from xpcompile._core.ir.printer import Symbol


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return Symbol, (str(value),)
        if isinstance(value, torch.memory_format):
            # Pickle would look it up through any module that has imported torch, such as a script.
            return pkgutil.resolve_name, (str(value),)
        return NotImplemented


def dumps(value: object) -> bytes:
    data = io.BytesIO()
    _Pickler(data).dump(value)
    return data.getvalue()
