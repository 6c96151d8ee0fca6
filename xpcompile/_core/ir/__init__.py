"""Graphs, guards and result templates as data, and the code that prints them as Python.

Start with `blocks` for the graph, and with `prologue` for what a warm call does around it. Tracers
build these, the passes rewrite graphs, and the runtime runs what is printed. Nothing here imports
Dynamo.
"""
