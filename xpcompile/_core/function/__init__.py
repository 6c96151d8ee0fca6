"""What describes a compiled function: its options, arguments, context and stats, and the budget.

Start reading at `job`, which bundles them for one function on one array library.
"""
