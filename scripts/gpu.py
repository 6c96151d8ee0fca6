"""Runs a slice of the tests, of the sweep and of the benchmarks on a GPU, within 10 minutes."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = "cuda_arithmetic cuda_graphs devices".split()
TESTS += "control_flow python_loops python_loop_fields any_number".split()
#: These are about other arrays than tensors, or call what SciPy has only for the CPU.
LEFT_OUT = "jax numpy strict ttest_1samp".split()
#: For these, Triton has been reported to differ from eager torch.
OPERATORS = "div.no_rounding_mode remainder log sqrt sort cumsum".split()


def find_device():
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"{sys.executable} has no torch, and so sees no GPU. Set PYTHON to one that has.")
    import torch

    if not torch.accelerator.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU.")
    return torch.accelerator.current_accelerator().type


def parts(device):
    """The name of each part, the seconds that it may take, and its arguments for Python."""
    jobs, on_device = str(min(os.cpu_count(), 8)), ("--device", device)
    files = [f"tests/integration/test_{name}.py" for name in TESTS]
    chosen = "-k", f"not ({' or '.join(LEFT_OUT)})"
    yield (
        "tests",
        270,
        ["-m", "pytest", "-q", "-p", "xdist", "-n", jobs, *on_device, *chosen, *files],
    )
    yield "sweep", 120, ["scripts/sweep.py", *OPERATORS, "--jobs", jobs, *on_device]
    yield (
        "benchmarks",
        170,
        ["benchmarks/run.py", "--only", "race", "--groups", "small", *on_device],
    )


def outcome(arguments, seconds):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The user's may warn, which fails a test.
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds} s"
        finally:
            if process.poll() is None:  # Its own children have to end too.
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only check that there is a GPU")
    options, device = parser.parse_args(), find_device()
    if not options.check:
        outcomes = {name: outcome(arguments, seconds) for name, seconds, arguments in parts(device)}
        print(*(f"{name}: {x}" for name, x in outcomes.items()), sep="\n")
        sys.exit(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()
