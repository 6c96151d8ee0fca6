"""Has Dynamo read the function's own source: for xpcompile, or inside the user's ``torch.compile``.

The dispatcher enters at `route`, and the public control flow at `engine`.
"""
