"""Runs the kernels of a NumPy call on the arrays themselves. Nothing here imports torch.

Start at `stored`, which loads a compiled graph. The code that Inductor has written around its
kernels runs with the `helper` and the `operators` in the place of torch.
"""
