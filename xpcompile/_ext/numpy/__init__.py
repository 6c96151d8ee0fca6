"""Serves calls on NumPy arrays from graphs of tensors, for the option ``numpy="torch"``.

Start at `frontend`. `conversion` turns arrays into tensors, `semantics` makes those follow NumPy's
rules, and `results` turns the graph's outputs back into arrays.
"""
