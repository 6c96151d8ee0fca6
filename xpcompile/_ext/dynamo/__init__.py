"""Has Dynamo read a function's source, where the tracer is not in charge.

That happens inside the user's own ``torch.compile``, where control flow goes to `engine`, and as a
last resort for a caller that waits, where the dispatcher enters at `reader`.
"""
