"""Restores torch's random generators after a run whose draws do not count."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from xpcompile._core.ir.blocks import Block, values_in
from xpcompile._core.ir.operators import draws
from xpcompile._core.util.origin import innermost_of_user, stack_of


def drawing_devices(block: Block) -> list[torch.device]:
    """Return the devices on which a block draws random numbers."""
    nodes = [node for node in block.all_nodes() if draws(node.op, node.args, node.kwargs)]
    return list({value.spec.device for x in nodes for value in values_in((x.result, x.writes))})


def others_may_draw() -> bool:
    """Return whether another thread is in the user's code. Jupyter's own threads never are."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(innermost_of_user(stack_of(frame)) for frame in frames.values())


def states_of(devices: Sequence[torch.device]) -> list[torch.Tensor]:
    """Return the state of the default random generator of each device."""
    return [
        torch.get_rng_state() if d.type == "cpu" else torch.get_device_module(d).get_rng_state(d)
        for d in devices
    ]


def restorer(devices: Sequence[torch.device]) -> Callable[[], None]:
    """Return a function that restores the random generators of `devices` to their present state."""
    states = states_of(devices)

    def restore() -> None:
        for device, state in zip(devices, states, strict=True):
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    return restore


@contextmanager
def rewinding(devices: Sequence[torch.device]) -> Iterator[None]:
    """Restore the random generators of `devices` when the block ends."""
    restore = restorer(devices)
    try:
        yield
    finally:
        restore()
