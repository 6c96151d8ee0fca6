"""Finds the Python objects that a call depends on, and the effects that it has.

Start with `walk`, which turns all that a call can reach into `facts`, and those into guards.
`templates` emits a result in terms of the guards' variables. `effects` lists the calls that a graph
cannot hold, and `barrier` and `speculation` keep a retrace from having any effect. `objects` takes
objects apart and builds copies, and `compare` compares two results.
"""
