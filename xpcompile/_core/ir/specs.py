"""The types of the tensors in a graph."""

from typing import NamedTuple, TypeAlias

import torch

from xpcompile._core.util.containers import walk

#: A length or stride. In a graph with dynamic sizes it may be symbolic.
Size: TypeAlias = int | torch.SymInt


#: The shape, dtype and device of a contiguous tensor.
Like: TypeAlias = tuple[list[Size], torch.dtype, torch.device]


def like(x: "torch.Tensor | Spec") -> Like:
    return list(x.shape), x.dtype, x.device


def is_one(size: Size) -> bool:
    """Return whether a size is the constant 1. Unlike ``==``, this guards no symbolic size."""
    return isinstance(size, int) and size == 1


class Spec(NamedTuple):
    """The type and memory layout of a tensor, without its data."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    conjugated: bool = False

    @classmethod
    def of(cls, x: torch.Tensor) -> "Spec":
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device, x.is_conj())

    @property
    def is_single(self) -> bool:
        """Whether it has one element, whatever the symbolic sizes are."""
        return all(map(is_one, self.shape))

    def empty(self) -> torch.Tensor:
        """Return an uninitialised tensor with this spec."""
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return x.conj() if self.conjugated else x

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


#: The spec of a 0-d boolean, such as a graph's flag.
FLAG = Spec((), (), torch.bool, torch.device("cpu"))


def span(x: torch.Tensor) -> int:
    """Return how many elements lie in memory from the first of a non-empty tensor to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in walk(value) if isinstance(leaf, torch.Tensor)]
