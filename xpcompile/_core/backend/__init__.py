"""The call of ``torch.compile``, and the backend that it is given.

Start at `compilation`, which makes that call. Its backend turns Dynamo's FX graph into xpcompile's
(`reader`), runs the passes, and hands the result to Inductor or the user's own backend (`backend`).
"""
