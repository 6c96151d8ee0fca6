"""Lowers a graph of NumPy's operations to torch's, and has ``torch.compile`` compile it.

Only the worker imports this, or a caller that waits. Start at `compiling`. `graph` turns each node
into a function that runs its rule on the compile's fake tensors. `operands` has what the rules are
written with, and `export` turns Inductor's output into what `runtime` can load without torch.
"""
