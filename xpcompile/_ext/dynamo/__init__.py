"""Has Dynamo read a function's own source, where xpcompile's tracer is not used.

That happens in two cases. For the last resort of a caller that waits, start at `reader`. For
control flow inside the user's own ``torch.compile``, start at `engine`.
"""
