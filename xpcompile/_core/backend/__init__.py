"""The call of ``torch.compile``, and the backend that it is given.

The front ends enter at `compilation`. The backend turns Dynamo's graph into xpcompile's (`reader`),
runs the passes, and hands the result to Inductor or to the user's own backend.
"""
