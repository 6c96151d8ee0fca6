"""The extensions, which add features to the core. Each is imported when a call first needs it.

`dynamic` lets one graph serve many sizes and numbers, and `loops` compiles Python's control flow.
`numpy` and `jax` are frontends for those arrays, and `dynamo` has Dynamo read a function's source.
The core imports none of them. Start at `loader`, through which it asks for them.
"""
