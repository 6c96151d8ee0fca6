"""Gets a trace's graph from the disk cache, from the worker process, or from this process.

Start at `graphs`. It looks in the disk cache (`store`). On a miss, it returns a `future` and gives
a `request` to the `compile_queue`, whose thread sends it to the worker (`process`). In that
process, `worker` has `compiling` call ``torch.compile``, and sends back a `stored` graph. A caller
that waits uses `local` instead, and compiles in its own process. Both go through `compiled`,
which alone needs Dynamo.

`claims` keep two processes from compiling one graph. At its exit, a process leaves its requests in
the `backlog`, which a `lingering` worker compiles. `refusals` remembers which graphs were slower.

`interpreter` has the worker's command line, `toolchain` what its kernels depend on, and
`inductor_cache` the folder in which it builds them.
"""
