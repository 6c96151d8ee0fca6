"""Decides what each call does: run a graph, run plain, or take a step towards a graph.

Start at `dispatcher`. It looks for an executable, and otherwise acts on the state of the call's
`entries`. `pipeline` has the steps from a trace to an executable, and `config` says what to try
after a failure. All that depends on the array library is behind a `frontend`.
"""
