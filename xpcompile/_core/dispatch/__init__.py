"""Decides what each call does: run a graph, run plain, or take a step towards a graph.

Start at `dispatcher`. It looks for an executable, and otherwise acts on the state of the call's
entry (`entries`). `pipeline` has the steps from a trace to an executable, and `config` says what to
try after a failure. All that depends on the array library is behind a `frontend`. `tracing` has
what those for torch and NumPy share, and `tensors` the one for torch.

On default settings, and with an empty disk cache, calls 1 and 2 are traced (`Pipeline.trace`) and
compared (`history`). The graph is then requested from the worker (`candidates`), and calls run
plain until it is back. In `validator`, the next call loads it, and one or more calls validate it
(`validation`, `timings`). All later ones are warm, and go through `Dispatcher._serve` alone.
"""
