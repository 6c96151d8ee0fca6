"""Helpers that the whole package shares: failures, ownership, clones, containers and bytecode.

Start reading at `errors` and `ownership`. `compat` has all of torch's internals that are used.
"""
