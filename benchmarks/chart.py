"""Draws the ratios of the race."""

import matplotlib.pyplot as plt
import numpy as np


def draw(results, path):
    """`results` maps a workload's label to the seconds of each contestant."""
    peers = [name for name in next(iter(results.values())) if name != "xpcompile"]
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    rows = np.arange(len(results))
    for peer, marker in zip(peers, "o^sD", strict=False):
        ratios = [times[peer] / times["xpcompile"] for times in results.values()]
        axes.scatter(ratios, rows, label=peer, marker=marker, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")  # noqa: RUF001
    axes.set_yticks(rows, list(results))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel(
        "Time of a warm call, relative to xpcompile (right of the line: xpcompile wins)"
    )
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(path, dpi=100)
