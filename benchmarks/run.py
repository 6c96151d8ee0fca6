"""Races xpcompile against NumPy, plain torch, torch.compile and jax.jit, and prints Markdown."""

import argparse
import os
import statistics
import subprocess
import sys

PARTS = "jobs race loops solvers sizes overhead startup hot scale threads".split()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or an accelerator such as cuda")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="how often to run each whole job")
    parser.add_argument("--jobs", nargs="+", help="run only the jobs with one of these words")
    parser.add_argument("--alone", action="store_true", help="run the whole jobs without peers")
    parser.add_argument("--groups", nargs="+", help="race only these groups of workloads")
    parser.add_argument("--chart", metavar="PNG", help="where to draw the race")
    return parser.parse_args()


def table(title, header, rows):
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def duration(seconds):
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def race_rows(chosen, device, results):
    from race import race

    for group in dict.fromkeys(workload.group for workload in chosen):
        ratios = []
        for workload in (workload for workload in chosen if workload.group == group):
            times = results[f"{group}: {workload.name}"] = race(workload, device)
            ours, *theirs = times.values()
            ratios.append([seconds / ours for seconds in theirs])
            yield f"{group}: {workload.name}", duration(ours), *(f"{r:.1f}" for r in ratios[-1])
        if len(ratios) > 1:
            means = map(statistics.geometric_mean, zip(*ratios, strict=True))
            yield f"**{group}, geometric mean**", "", *(f"**{mean:.1f}**" for mean in means)


def size_rows(device):
    from race import race_sizes
    from workloads import workloads

    for workload in (x for x in workloads() if x.group in ("small", "large")):
        fixed, dynamic = race_sizes(workload, device)
        name = f"{workload.group}: {workload.name}"
        yield name, duration(fixed), duration(dynamic), f"{dynamic / fixed:.2f}"


def scale_rows(device):
    from costs import peak_memory
    from race import race
    from workloads import workloads

    for pair in zip(workloads(), workloads(scale=10), strict=True):
        if pair[0].group == "large":
            small, large = (race(w, device, ("xpcompile", "plain torch", "jax.jit")) for w in pair)
            ours, *theirs = large.values()
            growth = ours / small["xpcompile"]
            memory = (" / ".join(peak_memory(workload, device)) for workload in pair)
            yield pair[0].name, f"{growth:.1f}", *(f"{t / ours:.1f}" for t in theirs), *memory


def main():
    options = parse_arguments()
    device = options.device
    os.environ |= {"SCIPY_ARRAY_API": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if "jobs" in options.only and device == "cpu":  # Before the pinning: the worker needs a core.
        import whole_jobs

        peers = () if options.alone else whole_jobs.PEERS
        rows = whole_jobs.rows(options.rounds, options.jobs, options.threads, peers)
        table("Whole jobs, in seconds", (*whole_jobs.HEADER, *peers), rows)
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if cores:  # JAX and BLAS size their thread pools by this, when they are imported.
        os.sched_setaffinity(0, cores[-options.threads :])

    import chart
    import costs
    import jax
    import loops
    import solvers
    import startup
    import torch
    from race import CONTESTANTS
    from workloads import workloads

    if device != "cpu" and not torch.accelerator.is_available():
        sys.exit(f"torch sees no {device} device.")
    torch.set_num_threads(options.threads)
    jax.config.update("jax_enable_x64", True)

    if "race" in options.only:
        chosen = [w for w in workloads() if not options.groups or w.group in options.groups]
        results = {}
        title = f"Warm calls on {options.threads} thread{'s' * (options.threads > 1)}"
        table(title, ("work", *CONTESTANTS), race_rows(chosen, device, results))
        if options.chart:
            chart.draw(results, options.chart)
    if "loops" in options.only:
        rows = (
            (name, duration(ours), *(f"{ours / x:.2f}" for x in explicit), duration(plain))
            for name, ours, *explicit, plain in loops.race(device)
        )
        table("A plain Python loop", loops.HEADER, rows)
    if "solvers" in options.only and device == "cpu":
        rows = (
            (
                name,
                duration(ours),
                duration(plain),
                f"{plain / ours:.1f}",
                "yes" if is_served else "no",
            )
            for name, ours, plain, is_served in solvers.race()
        )
        table("SciPy's solvers", solvers.HEADER, rows)
    if "sizes" in options.only:
        header = "work", "fixed size", "any size", "any / fixed"
        table("A graph for any size", header, size_rows(device))
    if "overhead" in options.only:
        table("Overhead", ("call", "added"), costs.overheads())
        table("NumPy input", ("arrays", "on tensors", "on NumPy"), costs.numpy_input())
    if "startup" in options.only:
        header = "work", "xpcompile", "torch.compile", "xpcompile / torch.compile"
        table('The first three calls with when="first"', header, startup.first_calls(device))
    if "hot" in options.only:
        header = "calls", "never compiled", "compiled at once", "hot", "hot / the better"
        table('when="hot"', header, startup.hot(device))
    if "scale" in options.only:
        header = "work", "time grows by", "plain torch", "jax.jit", "peak MB", "peak MB, ten times"
        table("Ten times the size", header, scale_rows(device))
    if "threads" in options.only and len(cores) > 1:
        os.sched_setaffinity(0, cores)
        again = [
            "--device",
            device,
            "--threads",
            "2",
            "--only",
            "race",
            "--groups",
            "large",
            "large cg",
        ]
        subprocess.run([sys.executable, __file__, *again], check=True)


if __name__ == "__main__":
    main()
