"""Which of Python's state a call depends on. Both front ends ask here.

The recorder takes all its guards from `walk`, and spells results in terms of them (`templates`).
Dynamo has guards of its own, to which `blind_spots` adds.
"""
