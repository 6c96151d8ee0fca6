"""The core: all that one call on tensors needs on default settings. It imports no extension."""
