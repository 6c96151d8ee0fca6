"""``python -m xpcompile``: shows or clears the disk cache, or runs a script to fill it."""

import argparse
import os
import sys
from pathlib import Path
from types import ModuleType

from xpcompile._api.overview import report, wait
from xpcompile._core.cache import inductor_cache
from xpcompile._core.cache.store import MAX_BYTES, Store


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m xpcompile")
    commands = parser.add_subparsers(dest="command", required=True)
    cache = commands.add_parser("cache", help="show or empty the disk cache")
    cache.add_argument("action", choices=("info", "clear"))
    run = commands.add_parser("run", help="run a script, wait for its compiles, and print a report")
    run.add_argument("script")
    run.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    if options.command == "cache":
        _cache(Store(), clear=options.action == "clear")
    elif os.path.isfile(options.script):
        # argparse would drop a "--" that is meant for the script.
        _run(sys.argv[sys.argv.index(options.script, 2) :])
    else:
        parser.error(f"there is no file {options.script}")


def _cache(store: Store, *, clear: bool) -> None:
    """Print the folders and sizes of the caches, after emptying them if `clear`."""
    if clear:
        try:
            store.clear()
            for folder in inductor_cache.existing():
                inductor_cache.clear(folder)
        except OSError as error:
            sys.exit(f"The cache cannot be cleared: {error}")
    graphs, size = store.usage()
    print(f"folder  {store.root}")
    print(f"graphs  {graphs}")
    print(f"size    {size / 2**20:.1f} of {MAX_BYTES // 2**20} MiB")
    if not store.is_private():
        print("It is not used, because others can write to it. `chmod -R go-w` it.")
    for folder in inductor_cache.existing():
        size = inductor_cache.usage(folder)
        print("\nInductor's kernels and headers")
        print(f"folder  {folder}")
        print(f"size    {size / 2**20:.1f} of {inductor_cache.MAX_BYTES // 2**20} MiB")


def _run(argv: list[str]) -> None:
    """Run a script as Python would. One that fails, other than by `sys.exit`, gets no report."""
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(argv[0]))
    # `runpy` would take the module away again before the script's threads and exit hooks have run.
    script = sys.modules["__main__"] = ModuleType("__main__")
    path = script.__file__ = os.path.abspath(argv[0])
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(script))
    except SystemExit:
        _finish()
        raise
    _finish()


def _finish() -> None:
    wait()
    print(report())


if __name__ == "__main__":
    main()
