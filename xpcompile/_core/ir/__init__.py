"""Graphs, guards and result templates as data, and the printer that writes them as Python.

The front ends build these, the passes rewrite graphs, and the runtime runs what is printed. Nothing
here imports Dynamo.
"""
