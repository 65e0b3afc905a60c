"""Plot replicates per second against the number of replicates that run side by side, for docs/performance.md."""

import time
from pathlib import Path

import numpy as np
from benchmarks import logistic, mixed, normal
from matplotlib import pyplot

import jaxmiss as jm
from jaxmiss.batch.devices import on_cpu, worker_count
from jaxmiss.batch.runner import run_in_order
from jaxmiss.study import scenario
from jaxmiss.study.plan import Plan

SECONDS = 0.5


def rate(config, size):
    """Generating and fitting, without writing, with every worker busy."""
    own, scenario.block_size = scenario.block_size, lambda _: size
    try:
        cell = Plan(config, 10**6).scenarios[0]
        cell.run(0)
    finally:
        scenario.block_size = own
    start = time.perf_counter()
    for done, _ in enumerate(run_in_order(cell.run, range(0, 10**8, cell.span), worker_count()), 1):
        if time.perf_counter() - start > SECONDS and done % worker_count() == 0:
            return done * cell.span / (time.perf_counter() - start)


def main():
    configs = {
        "B1 normal EM": normal.B1,
        "B4 exact logistic": {"methods": ["exact"], "data": logistic.DESIGN | {"n": 200}, "missing": {"rate": 0.3}},
        "B5 REML": mixed.B5,
        "B6 MMRM": mixed.B6,
    }
    sizes = 4 ** np.arange(5 if on_cpu() else 8)
    figure, ax = pyplot.subplots(figsize=(6.5, 4), layout="constrained")
    for name, config in configs.items():
        rates = [rate(config, int(size)) for size in sizes]
        print(name, np.round(rates))
        ax.loglog(sizes, rates, "o-", label=name)
    ax.set(xlabel="Replicates side by side in a block", ylabel="Replicates per second", title=f"On {jm.use_device()}")
    ax.set_xticks(sizes, sizes)
    ax.tick_params(axis="x", which="minor", bottom=False)
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(Path(__file__).parents[1] / "docs" / "throughput.png", dpi=90)


if __name__ == "__main__":
    main()
