"""Linear mixed models: B5, B6, S4, S5, S6 and S8."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmiss as jm
from benchmarks.timing import CORES, PEERS, median_time, peak_gigabytes, peer_seconds, require_agreement, timed

SLOPES, REPEATED = "y ~ t*arm + (t | id)", "y ~ base + arm*visit + us(visit | id)"
LINES = {"model": "longitudinal", "n": 50, "times": list(range(10)), "beta": [1, 0.2, 0, 0.1], "random_sd": [1, 0.3]}
B5 = {
    "methods": ["lmm"],
    "data": LINES | {"random_correlation": 0.3},
    "missing": {"rate": 0.2, "monotone": False, "columns": [f"y{j + 1}" for j in range(10)]},
}


def _repeated(n, visits):
    data = LINES | {"n": n, "times": list(range(visits)), "random_sd": 0.7, "base": 0.5, "autocorrelation": 0.5}
    data["sd"] = np.linspace(1, 2, visits).tolist()
    return {"methods": ["mmrm"], "data": data, "missing": {"mechanism": "mar", "rate": 0.2}}


B6 = _repeated(200, 6)


def _long(wide):
    responses = wide.filter(regex=r"^y\d")
    subject, visit = np.divmod(np.arange(responses.size), responses.shape[1])
    columns = {name: wide[name].to_numpy()[subject] for name in ("arm", "base")}
    visits = pd.Categorical.from_codes(visit, [f"V{j + 1:02}" for j in range(responses.shape[1])])
    return pd.DataFrame({"id": subject, "t": 1.0 * visit, "visit": visits, "y": responses.to_numpy().ravel()} | columns)


def _frames(config, count, **data):
    """Fresh data sets of a study's design, in long form."""
    config = config | {"methods": ["full_data"], "data": config["data"] | data}
    study = jm.run_study(config, replicates=count, progress=False)
    return [_long(study.replay(j)) for j in range(count)]


def _write(folder, frames):
    pd.concat(frames, keys=range(len(frames)), names=["set", None]).reset_index("set").to_csv(
        folder / "x.csv", index=False
    )
    return folder / "x.csv"


def _difference(fit, estimates, errors):
    """In standard errors, with the errors themselves compared too."""
    gaps = np.r_[fit.params.to_numpy() - np.asarray(estimates), fit.bse.to_numpy() - np.asarray(errors)]
    return require_agreement(np.abs(gaps / np.tile(fit.bse, 2)).max(), 5e-3)


def _r(folder, method, fit, frames, copies=1):
    command = ["Rscript", PEERS / "mixed.R", method, fit.formula, _write(folder, frames), folder / "table.csv"]
    seconds = peer_seconds(command, copies) / (len(frames) * copies)
    table = pd.read_csv(folder / "table.csv")
    return {"peer": seconds, "difference": _difference(fit, table["Estimate"], table["Std. Error"])}


def _mixedlm(frame):
    import mixedlm_rs

    warnings.simplefilter("ignore")
    fit = mixedlm_rs.mixedlm("y ~ t*arm", frame, groups="id", re_formula="~t", missing="drop").fit()
    return fit.fe_params, fit.bse_fe


def _replicates(folder, name, config, fit, count, target, peer):
    def study(seed):
        return jm.run_study(config | {"seed": seed}, folder / str(seed), replicates=count, progress=False, report=False)

    results = []
    for way, run in (("in a study", study), ("by bootstrap", lambda seed: fit.bootstrap(count, seed))):
        first, _ = timed(run, 0)
        seconds, _ = median_time(run, [1, 2, 3])
        results.append({"row": f"{name} {way}", "ours": seconds / count, "compile": first - seconds, "target": target})
        results[-1]["memory"] = peak_gigabytes()
    answer = peer()
    return [result | answer for result in results]


def b5(folder, peers):
    frames = _frames(B5, 200)
    fit = jm.lmm(SLOPES, frames[-1])

    def peer():
        seconds = peer_seconds([sys.executable, PEERS / "mixedlm_peer.py", _write(folder, frames)], CORES)
        return {"peer": seconds / (len(frames) * CORES), "difference": _difference(fit, *_mixedlm(frames[-1]))}

    return _replicates(folder, "B5 REML", B5, fit, 30_000, 3, peer if peers else dict)


def b6(folder, peers):
    frames = _frames(B6, 30)
    fit = jm.lmm(REPEATED, frames[-1])
    peer = (lambda: _r(folder, "satterthwaite", fit, frames, CORES)) if peers else dict
    return _replicates(folder, "B6 MMRM", B6, fit, 2000, 50, peer)


def _one_fit(row, target, formula, frames, model=jm.lmm, **options):
    def run(frame):
        fit = model(formula, frame, **options)
        return fit, fit.tidy()

    first = timed(run, frames[0])[0]
    seconds, (fit, _) = median_time(run, frames[1:])
    return {"row": row, "ours": seconds, "compile": first - seconds, "target": target, "memory": peak_gigabytes()}, fit


def s4(folder, peers):
    def table(rng):
        subject, t = np.divmod(np.arange(1_000_000), 10)
        arm, (first, second) = (
            subject % 2,
            rng.multivariate_normal([0, 0], [[1, 0.09], [0.09, 0.09]], 100_000)[subject].T,
        )
        y = 1 + first + (0.2 + 0.1 * arm + second) * t + rng.normal(size=len(t))
        return pd.DataFrame(
            {"id": subject, "t": 1.0 * t, "arm": 1.0 * arm, "y": np.where(rng.random(len(t)) < 0.2, np.nan, y)}
        )

    frames = [table(np.random.default_rng(seed)) for seed in range(10)]
    result, fit = _one_fit("S4 REML, 100,000 groups", 2, SLOPES, frames)
    if peers:
        result["peer"], answer = median_time(_mixedlm, frames[1:])
        result["difference"] = _difference(fit, *answer)
    return [result]


def s5(folder, peers):
    frame = pd.read_csv(Path(__file__).parents[2] / "tests" / "data" / "insteval.csv.xz")
    frames = [frame.sample(frac=1, random_state=seed) for seed in range(4)]
    result, fit = _one_fit("S5 InstEval", 3, "y ~ service + (1 | s) + (1 | d) + (1 | dept)", frames)
    return [result | (_r(folder, "lme4", fit, frames[-1:]) if peers else {})]


def s6(folder, peers):
    frames = _frames(_repeated(2000, 12), 4)
    result, fit = _one_fit("S6 MMRM, 2,000 x 12", 50, REPEATED, frames, df="kenward_roger")
    return [result | (_r(folder, "kenward_roger", fit, frames[-1:]) if peers else {})]


def s8(folder, peers):
    frames = [frame[["id", "t", "arm", "y"]].dropna() for frame in _frames(B5, 300)]
    result, fit = _one_fit("S8 REML, one small data set", 1, SLOPES, frames)
    if peers:
        import lme_python
        import polars

        def run(frame):
            answer = lme_python.lmer(SLOPES, frame)
            return answer.coefficients, answer.std_errors

        result["peer"], answer = median_time(run, [polars.from_pandas(frame) for frame in frames])
        result["difference"] = _difference(fit, *answer)
    return [result]


ROWS = {"B5": b5, "B6": b6, "S4": s4, "S5": s5, "S6": s6, "S8": s8}
