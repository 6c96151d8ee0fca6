"""The core: all that one call on tensors needs on default settings. It imports no extension.

Start reading at `dispatch.dispatcher`, which decides what each call does.
"""
