"""Gets the graph for a recording from the disk cache, or has another process compile it.

The dispatcher enters at `catalogue`. That writes a `request` for an `order`, which the `courier`
takes to the `process`. There, `main` has `compiling` call ``torch.compile``, and sends back a
`stored` graph. Only those two run in the worker, and nothing else here imports Dynamo.
`interpreter` has the worker's command line, and `toolchain` what its kernels depend on.
"""
