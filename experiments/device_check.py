"""Check that every model and study method gives the CPU's answers on this machine's GPU, and time the B rows there.

    python experiments/device_check.py [--no-timing] [--rehearse]

Each check runs once on the GPU and once on the CPU, in processes side by side. Methods that draw random numbers
may part ways after a rounding difference, so they are held to Monte Carlo error; all others to 1e-4 standard errors.
Without a GPU, --rehearse runs the block sizes and layouts that are chosen for one on the CPU, and times nothing.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
import tomllib
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks import first_answer
from benchmarks.timing import CORES

ROOT = Path(__file__).parents[1]
REPLICATES = 16
RANDOM = "(?i)saem|study: nlmm|mult|mice|hot_deck|stochastic|bayes|semiparametric"


def studies():
    """For each family of data, its first shipped scenario with each method that applies."""
    from jaxmiss import InputError
    from jaxmiss.study.methods import METHODS
    from jaxmiss.study.plan import Plan

    found = {}
    for path in sorted((ROOT / "configs").glob("*.toml")):
        config = tomllib.loads(path.read_text()) | {"replicates": REPLICATES, "report": {}}
        config["grid"] = {key: values[:1] for key, values in config.get("grid", {}).items()}
        for name in METHODS if "path" not in config["data"] else ():
            try:
                family = Plan(config | {"methods": [name]}).scenarios[0].design.family
            except InputError:
                continue
            if family != "nonlinear":
                found.setdefault(f"{family} study: {name}", config | {"methods": [name]})
            elif name == "nlmm":  # the other methods would run quadrature in three dimensions, which takes minutes
                found.setdefault(f"{family} study: {name}", config)
    assert {name.split()[-1] for name in found} == set(METHODS), "a method has no shipped config to run in"
    return found


def pretend_to_be_a_gpu():
    import jax

    from jaxmiss.batch import devices

    jax.default_backend, devices.available_memory = lambda: "gpu", lambda: 8 << 30


def answers(part, parts):
    """Estimates and standard errors of one share of the checks."""
    import jaxmiss as jm

    warnings.simplefilter("ignore")
    results = {}
    for name, task in list((first_answer.MODELS | studies()).items())[part::parts]:
        print(f"{time.strftime('%X')} {jm.use_device()}: {name}", file=sys.stderr, flush=True)
        if isinstance(task, dict):
            table = jm.run_study(task, progress=False).estimates
        else:
            result = eval(task, {"jm": jm, "numpy": np, "data": jm.read_table(first_answer.DATA)})
            if not isinstance(result, jm.Fit):
                continue
            table = result.tidy()
        results[name] = table[["estimate", "std_error"]].to_numpy(float)
    return results


def compare(folder, rehearse):
    parts = max(1, min(CORES // 2, 6))

    def run(task):
        platform, part = task
        environment = (
            os.environ
            | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            | ({"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {})
        )
        path = folder / f"{platform}{part}"
        command = [sys.executable, __file__, "--worker", str(part), str(parts), path]
        subprocess.run(command + ["--rehearse"] * (rehearse and platform != "cpu"), env=environment, check=True)
        return pickle.loads(path.read_bytes())

    with ThreadPoolExecutor(2 * parts) as pool:
        results = list(pool.map(run, [(platform, part) for part in range(parts) for platform in ("cpu", "best")]))
    rows = {}
    for cpu, best in zip(results[::2], results[1::2], strict=True):
        for name, expected in cpu.items():
            gaps = np.abs(best[name] - expected).max(1) / np.fmax(expected[:, 1], 1e-6 * np.abs(expected[:, 0]) + 1e-12)
            rows[name] = np.nanmedian(gaps), np.nanmax(gaps), (np.isnan(best[name]) != np.isnan(expected)).mean()
    table = pd.DataFrame(rows, ["median", "largest", "failed on one"]).T
    random = table.index.str.contains(RANDOM)
    table["agrees"] = np.where(random, table["median"] < 0.5, table["largest"] < 1e-4) & (table["failed on one"] < 0.05)
    print("Differences in standard errors", table.to_string(float_format="{:.2g}".format), sep="\n")
    return table["agrees"].all()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        if options.rehearse:
            pretend_to_be_a_gpu()
        Path(options.worker[2]).write_bytes(pickle.dumps(answers(*map(int, options.worker[:2]))))
        return
    subprocess.run([sys.executable, "-c", "import jaxmiss; print('On', jaxmiss.use_device())"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        agrees = compare(Path(folder), options.rehearse)
    if not (options.no_timing or options.rehearse):
        rows = [f"B{number}" for number in range(1, 9)]
        subprocess.run([sys.executable, ROOT / "experiments" / "benchmark.py", *rows, "--no-peers"], check=True)
    sys.exit(0 if agrees else "Some answers differ from the CPU's.")


if __name__ == "__main__":
    main()
