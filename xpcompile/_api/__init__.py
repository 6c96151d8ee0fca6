"""What users call: the decorator, `wrap`, control flow and `explain`.

A call finds its array library here, and goes on to `_jax` or `_torch`, which load on first use.
"""
