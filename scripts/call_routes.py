"""Prints the table in ``docs/coverage.md``: how each listed call compiles.

    ./run coverage [LISTS]

The lists are in ``tests/ecosystem/``. The default is ``calls.txt``.
"""

import os
import sys
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.
sys.path.append(str(Path(__file__).parent.parent / "tests" / "ecosystem"))

import calls
import sklearn

import xpcompile


def outcome(expression):
    report = xpcompile.explain(calls.as_function(expression), *calls.inputs(0))
    rows = dict(report._rows)
    if not report.whole:
        return f"plain: {rows['cause']}"
    return report.route + ", with a host call" * ("host calls" in rows)


def main(paths):
    sklearn.set_config(array_api_dispatch=True)
    outcomes = {line: outcome(line) for path in paths for line in calls.expressions(path)}
    print("| call | route |\n|---|---|")
    for expression, text in outcomes.items():
        print(f"| `{expression}` | {text} |")
    whole = sum(not text.startswith("plain") for text in outcomes.values())
    print(f"\n{whole} of {len(outcomes)} compile whole.")


if __name__ == "__main__":
    main(sys.argv[1:] or [calls.LIST])
