"""Chained equations: B2, S2, and a large table of mixed columns."""

import jax
import numpy as np
import pandas as pd

import jaxmiss as jm
from benchmarks.timing import CORES, PEERS, median_time, peak_gigabytes, peer_seconds, require_agreement, timed

MICE = ["Rscript", PEERS / "mice.R"]
B2 = {
    "methods": [{"name": "mice", "m": 20, "iterations": 10}],
    "data": {"model": "normal", "n": 500, "mean": [0] * 5, "correlation": 0.5},
    "missing": {"mechanism": "mcar", "rate": 0.3},
}


def _peer_fit(folder, frame, m, ours):
    """The peer's seconds, and the root mean square difference from `ours` in Monte Carlo errors."""
    frame.to_csv(folder / "x.csv", index=False)
    seconds = peer_seconds([*MICE, "fit", folder / "x.csv", folder / "answer.txt", m])
    estimate, _, between = np.loadtxt(folder / "answer.txt").T
    return seconds, require_agreement(np.sqrt(np.mean((ours - estimate) ** 2) / (2 * between.mean() / m)), 2)


def b2(folder, peers):
    def study(seed):
        return jm.run_study(B2 | {"seed": seed}, folder / str(seed), replicates=count, progress=False, report=False)

    count = 768
    first, _ = timed(study, 0)
    seconds, result = timed(study, 1)
    row = {"row": "B2 chained PMM, per replicate", "ours": seconds / count, "compile": first - seconds, "target": 20}
    row["memory"] = peak_gigabytes()
    if peers:
        row["peer"] = peer_seconds([*MICE, "replicates", 15], CORES) / (15 * CORES)
        ours = result.estimates.query("replicate == 0")["estimate"].to_numpy()[-5:]
        row["difference"] = _peer_fit(folder, result.replay(0), 20, ours)[1]
    return [row]


def s2(folder, peers):
    def table(seed):
        rng = np.random.default_rng(seed)
        x = rng.multivariate_normal(np.zeros(20), 0.5 + 0.5 * np.eye(20), 10_000)
        return pd.DataFrame(np.where(rng.random(x.shape) < 0.2, np.nan, x)).add_prefix("x")

    def fit(frame):
        return jm.mice(frame, 5, 10, progress=False).fit(jm.linear, "x19 ~ .").tidy()

    first, _ = timed(fit, table(0))
    seconds, ours = median_time(fit, map(table, range(1, 6)))
    row = {"row": "S2 chained PMM, 10,000 x 20", "ours": seconds, "compile": first - seconds, "target": 10}
    if peers:
        row["peer"], row["difference"] = _peer_fit(folder, table(5), 5, ours["estimate"].to_numpy())
    return [row]


def mixed_table(n):
    """30 numeric, 10 binary, 5 unordered and 5 ordered columns, each with 20% gaps."""
    rng = np.random.default_rng(0)
    x, columns = rng.normal(size=n) * 0.6 + rng.normal(size=(50, n)) * 0.8, {}
    for j, values in enumerate(x):
        cuts = [] if j < 30 else [0.3] if j < 40 else [-0.7, 0, 0.7] if j < 45 else [-1, -0.3, 0.3, 1]
        if cuts:
            values = pd.Categorical.from_codes(np.digitize(values, cuts), list("abcde")[: len(cuts) + 1], j >= 45)
        columns[f"x{j}"] = pd.Series(values).mask(rng.random(n) < 0.2)
    return pd.DataFrame(columns)


def large(folder, peers):
    rows, compiling = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith("backend_compile_duration"))
    )
    for n in (10_000, 100_000):
        compiling.clear()
        seconds, _ = timed(jm.mice, mixed_table(n), 2, 10, progress=False)
        row = {"row": f"Two chains on {n:,} x 50 mixed", "ours": seconds - sum(compiling), "compile": sum(compiling)}
        rows.append(row | {"memory": peak_gigabytes()})
    return rows


ROWS = {"B2": b2, "S2": s2, "chained_large": large}
