"""Times calls that take turns, so that a change in the machine's speed hits them all alike."""

import statistics
import time

import xpcompile


def _per_call(call, count):
    started = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - started) / count


def take_turns(calls, rounds=7, seconds=0.04):
    """The median seconds per call of each, from rounds in which every one has a turn."""
    counts = {name: max(1, int(seconds / _per_call(call, 3))) for name, call in calls.items()}
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(_per_call(call, counts[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def warm_up(call):
    """Make enough calls for a function on default settings to be compiled and validated."""
    for _ in range(5):
        started = time.perf_counter()
        for k in range(20):
            call()
            if k >= 2 and time.perf_counter() - started > 0.1:
                break
        xpcompile.wait()
