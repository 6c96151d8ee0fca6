"""The second route: run the real call, and note its operations and all that they depended on."""
