"""Time jaxmiss beside its fastest peers, on answers that the same run shows to agree.

    python experiments/benchmark.py [ROW ...] [--no-peers] [--json FILE]

docs/performance.md describes the rows and how to install the peers. Each row runs in a process of its own with
an empty compilation cache, so that its compile time and peak memory are its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import bayes, chained, first_answer, generalised, logistic, mixed, normal, trials
from benchmarks.timing import peak_gigabytes

MODULES = [normal, chained, logistic, mixed, generalised, bayes, trials, first_answer]
ROWS = {name: row for module in MODULES for name, row in module.ROWS.items()}


def run_row(name, peers):
    with tempfile.TemporaryDirectory() as folder:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        environment["XDG_CACHE_HOME"] = folder
        command = [sys.executable, __file__, name, "--worker", folder, *([] if peers else ["--no-peers"])]
        subprocess.run(command, env=environment, check=True)
        return json.loads((Path(folder) / "result.json").read_text())


def line(result):
    parts = [f"{result['row']:34}", f"ours {1000 * result['ours']:9.4g} ms"]
    if result.get("peer"):
        ratio = result["peer"] / result["ours"]
        parts.append(f"peer {1000 * result['peer']:9.4g} ms  ratio {ratio:6.3g}")
        if "target" in result:
            parts.append(f"target {result['target']:g}: {'met' if ratio >= result['target'] else 'MISSED'}")
    figures = {"compile": "compile {:.1f} s", "memory": "peak {:.2f} GB", "difference": "differ by {:.1g}"}
    return "  ".join(parts + [form.format(result[key]) for key, form in figures.items() if key in result])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--no-peers", action="store_true", help="time jaxmiss alone")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows: {sorted(unknown)}")
    if options.worker:
        results = ROWS[options.rows[0]](options.worker, not options.no_peers)
        if len(results) == 1:
            results[0].setdefault("memory", peak_gigabytes())
        (options.worker / "result.json").write_text(json.dumps(results))
        return
    results = []
    for name in options.rows or ROWS:
        for result in run_row(name, not options.no_peers):
            results.append(result)
            print(line(result), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
