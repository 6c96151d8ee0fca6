"""What a warm call needs: quick guards, loaded kernels, autograd and host calls.

Start with `program`, which wraps a compiled kernel so that it behaves as the plain call does.
`kernels` loads what the worker has compiled. Nothing here imports Dynamo, and Inductor is imported
only for kernels that cannot be loaded without it. A call on NumPy's arrays shares the
`adapters`, `launcher`, `libraries` and `host`, which import no torch either.
"""
