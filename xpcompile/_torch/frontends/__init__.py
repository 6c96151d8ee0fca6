"""The two ways from a Python function to ``torch.compile``. The dispatcher chooses between them.

`dynamo` hands over the function itself. `record` runs it, and hands over what it did.
"""
