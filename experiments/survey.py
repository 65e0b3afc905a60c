"""Time every public function and command on a small and a large awkward input, to find the slowest.

    python experiments/survey.py [GROUP ...] [--size small|large] [--only REGEX] [--profile]

The inputs are unlike the benchmark's: other widths, unbalanced groups, many patterns and factors with many levels.
Each group runs in a process of its own with an empty compilation cache. "First" includes compiling, and "again" is
the same call repeated. The large inputs have a hundred times the rows of the small ones.
"""

import argparse
import cProfile
import os
import pstats
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.timing import peak_gigabytes, timed

SCALES = {"small": 1, "large": 100}
X = " + ".join(f"x{j}" for j in range(1, 14))
# A name before " = " is kept for the later calls of its group.
GROUPS = {
    "normal": [
        "jm.describe(cohort)",
        "jm.ampute(complete, 'mar')",
        "fit = jm.normal(numbers)",
        "fit.predict(numbers)",
        "fit.bootstrap(20)",
        "jm.little_test(numbers)",
        "jm.listwise(numbers)",
        "jm.pairwise(numbers)",
        "jm.ipw(cohort, ['x1', 'x2', 'x3'], predictors=['age', 'site'])",
        "jm.impute(numbers, 'stochastic_regression')",
        "jm.impute(numbers, 'hot_deck')",
        "imps = jm.multiple_impute(numbers)",
        "imps.fit(jm.listwise)",
        "jm.mixture(clusters, 3)",
        "jm.censored_exponential(cohort, 'age', 'case')",
    ],
    "mice": [
        "imps = jm.mice(cohort, m=6)",
        f"imps.fit(jm.linear, 'y ~ {X} + grade + site')",
        f"imps.fit(jm.logistic, 'case ~ {X} + grade + site')",
        "imps.fit(jm.lmm, 'y ~ x1 + x2 + (1 | site)')",
        "imps.fit(jm.glmm, 'case ~ x1 + x2 + (1 | site)')",
        "imps.long()",
        "imps.apply(cohort.head(100))",
        "jm.mice(cohort[['y', 'x1', 'x2', 'smoker']], m=6, analysis='y ~ x1*x2 + smoker')",
        "jm.mice(cohort[['y', 'x1', 'x2', 'site']], m=6, cluster='site')",
    ],
    "regression": [
        f"fit = jm.linear('y ~ {X} + age', cohort)",
        "fit.predict(cohort)",
        "fit.bootstrap(20)",
        f"fit = jm.logistic('case ~ {X} + age', cohort)",
        "fit.lr_test()",
        "jm.logistic('case ~ x1 + x2 + x3 + x4 + age', cohort).select()",
        "jm.logistic('case ~ x1 + x2 + grade + smoker + site', cohort)",
        "jm.logistic('case ~ x1*x2 + x3 + smoker + bs(age, df=4)', cohort)",
        "jm.logistic('case ~ x1 + x2 + x3', cohort, mechanism='ni')",
        "jm.logistic('case ~ x1 + x2 + x3', cohort.head(4000), method='semiparametric', bootstrap=20)",
        "jm.ni_test('case ~ x1 + x2 + x3', cohort)",
    ],
    "lmm": [
        "fit = jm.lmm('y ~ t*arm + base + site + (t + I(t**2) | id)', trial)",
        "fit.anova()",
        "fit.ls_means('arm')",
        "fit.random_effects()",
        "fit.predict(trial, interval='prediction')",
        "fit.component_intervals()",
        "fit.bootstrap(100)",
        "fit.cooks_distance('id')",
        "fit.power('t:arm[T.b]', n=100)",
        "jm.lmm('y ~ t*arm + (t | site/id)', trial, df='kenward_roger')",
        "jm.lmm('y ~ t*arm + (1 | id) + (1 | rater)', trial)",
        "jm.lmm('y ~ t*arm + (1 | id)', trial, robust=True)",
        "jm.lmm('y ~ t*arm + (1 | id)', trial).hausman()",
        "fit = jm.lmm('y ~ base + site + arm*C(t) + us(t | arm/id)', trial, df='kenward_roger')",
        "fit.ls_differences('arm', by='t')",
        "jm.lmm('y ~ t*arm + (1 | site) + toeph(t | id)', trial)",
        "jm.lmm('y ~ t*arm + (1 | id) + sp_exp(day | id)', trial)",
    ],
    "glmm": [
        "fit = jm.glmm('case ~ t*arm + base + site + (1 | id)', trial)",
        "fit.predict(trial, population=True)",
        "fit.bootstrap(20)",
        "fit.residuals('quantile')",
        "jm.glmm('case ~ t*arm + (t | id)', trial)",
        "jm.glmm('count ~ t*arm + (1 | site/id)', trial, 'negative_binomial')",
        "jm.glmm('count ~ t*arm + (1 | id) + (1 | rater)', trial, 'poisson')",
    ],
    "nlmm": [
        "fit = jm.nlmm('level ~ one_compartment(dose, hour) + (cl | id)', trial)",
        "fit.bootstrap(20)",
        "jm.nlmm('level ~ one_compartment(dose, hour) + (ka + cl + v || id)', trial)",
        "jm.nlmm('level ~ one_compartment(dose, hour) + (ka + cl + v || id)', trial, method='saem')",
    ],
    "bayes": [
        "fit = jm.bayes('y ~ age + site', cohort)",
        "fit.predict_interval(cohort)",
        "jm.bayes('y ~ age + site', cohort, errors='t', prior='horseshoe')",
        "jm.bayes('y ~ age + site', cohort, method='mode')",
        "jm.bayes('y ~ x1 + x2 + x3 + age', cohort)",
        "jm.bayes('y ~ t*arm + (t | id)', trial)",
    ],
    "trials": [
        "fit = jm.lmm('y ~ base*C(t) + arm*C(t) + site + us(t | id)', trial)",
        "result = jm.sensitivity(fit, 'arm', 'a', 'cir')",
        "result.compare()",
        "result.tipping(arm='b')",
        "jm.sensitivity(fit, 'arm', 'a', 'j2r', method='bayes', m=100)",
        "joint = jm.shared_parameter('y ~ t*arm + (t | id)', trial, visit='t')",
        "joint.grid()",
    ],
    "commands": [
        "command('describe', cohort_file)",
        "command('impute', cohort_file, '-m', '6', '--out', fresh('.csv'))",
        "command('fit', 'logistic', 'case ~ x1 + x2 + grade', cohort_file)",
        "command('fit', 'lmm', 'y ~ t*arm + (t | id)', trial_file)",
        "jm.run_study(study, out=fresh(''), progress=False)",
    ],
}


def tables(scale):
    import numpy as np
    import pandas as pd

    rng, n = np.random.default_rng(scale), 330 * scale
    x = rng.normal(size=(n, 13)) + 0.7 * rng.normal(size=(n, 1))
    site = rng.zipf(1.3, n) % (8 if scale == 1 else 40)
    eta = x[:, :4] @ [0.5, -0.4, 0.3, 0.2] + 0.4 * rng.normal(size=40)[site]
    complete = pd.DataFrame(x, columns=X.split(" + "))
    numbers = complete.mask(rng.random(x.shape) < np.linspace(0.3, 0.02, 13))
    grade = pd.cut(x[:, 0] + rng.normal(size=n), [-np.inf, -1, 0, 1, np.inf], labels=["I", "II", "III", "IV"])
    cohort = numbers.assign(
        age=rng.uniform(20, 80, n),
        site=[f"s{j}" for j in site],
        grade=pd.Series(grade).mask(rng.random(n) < 0.15),
        smoker=pd.Series(np.where(x[:, 1] + rng.normal(size=n) > 0.5, "yes", "no")).mask(rng.random(n) < 0.1),
        y=eta + rng.standard_t(4, n),
        case=1 * (eta + rng.logistic(size=n) > 0),
    )
    clusters = numbers.iloc[:, :4] + 4 * np.eye(4)[rng.integers(0, 3, n)]

    subjects = 70 * scale
    who, t = np.nonzero(np.arange(7) <= rng.geometric(0.12, subjects)[:, None])
    b, arm, centre = rng.normal(size=(subjects, 4))[who], who % 3, (rng.zipf(1.3, subjects) % 8)[who]
    rater, hour = rng.integers(0, 6 * int(scale**0.8), len(t)), np.array([0.5, 1, 2, 4, 8, 12, 24])[t]
    eta = b[:, 0] + (0.2 * b[:, 1] - 0.1 * arm) * t + 0.3 * np.sin(rater) + 0.3 * np.cos(centre)
    ka, cl, v = np.exp(np.log([1.5, 2.5, 30]) + [0.5, 0.3, 0.2] * b[:, :3]).T
    curve = 100 * ka / (v * ka - cl) * (np.exp(-cl / v * hour) - np.exp(-ka * hour))
    trial = pd.DataFrame({"id": who, "t": t, "rater": rater, "hour": hour, "dose": 100, "base": b[:, 3]}).assign(
        arm=np.array(["a", "b", "c"])[arm],
        site=[f"s{j}" for j in centre],
        day=7 * t + rng.uniform(-2, 2, len(t)),
        y=eta + 0.03 * b[:, 2] * t**2 + rng.normal(size=len(t)),
        case=1 * (eta + rng.logistic(size=len(t)) > 0),
        count=rng.negative_binomial(3, 3 / (3 + np.exp(0.5 * eta))),
        level=curve + 0.2 * rng.normal(size=len(t)),
    )
    study = {
        "seed": 1,
        "replicates": 20 * scale,
        "methods": ["complete_case", "em", "multiple"],
        "data": {"model": "normal", "n": 130, "mean": [0] * 7, "sd": [1] * 7, "correlation": 0.4},
        "missing": {"mechanism": "mar", "rate": 0.2},
        "grid": {"missing.rate": [0.1, 0.2, 0.3], "data.n": [130, 260]},
    }
    return dict(complete=complete, numbers=numbers, cohort=cohort, clusters=clusters, trial=trial, study=study)  # noqa: C408


def work(group, options, folder):
    import jaxmiss as jm

    def command(*arguments):
        subprocess.run([sys.executable, "-m", "jaxmiss.cli", *arguments], check=True, capture_output=True)

    warnings.simplefilter("ignore")
    names = tables(SCALES[options.size[0]]) | {"jm": jm, "command": command}
    names["fresh"] = lambda suffix: Path(tempfile.mkdtemp(dir=folder)) / f"out{suffix}"
    for name in ("cohort", "trial") if group == "commands" else ():
        names[f"{name}_file"] = folder / f"{name}.csv"
        names[name].to_csv(names[f"{name}_file"], index=False)
    for line in GROUPS[group]:
        name, _, call = line.rpartition(" = ")
        if not re.search(options.only, line):
            continue
        first, _ = timed(eval, call, names)
        profile = cProfile.Profile()
        again, names[name] = timed(profile.runcall, eval, call, names) if options.profile else timed(eval, call, names)
        status = getattr(names[name], "status", "")
        figures = f"first {first:6.2f} s  again {again:7.3f} s  peak {peak_gigabytes():4.1f} GB"
        print(f"{options.size[0]}  {figures}  {call.replace(X, 'x1 + ... + x13')}  {status}", flush=True)
        if options.profile:
            pstats.Stats(profile).sort_stats("cumulative").print_stats(25)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", help=f"default: {' '.join(GROUPS)}")
    parser.add_argument("--size", nargs=1, choices=SCALES, default=list(SCALES))
    parser.add_argument("--only", default="", help="the calls that match this; include those that they depend on")
    parser.add_argument("--profile", action="store_true", help="show where the repeated call spends its time")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.groups[0], options, options.worker)
        return
    for group in options.groups or GROUPS:
        for size in options.size:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, group, "--size", size, "--only", options.only, "--worker", folder]
                subprocess.run(command + ["--profile"] * options.profile, env=os.environ | {"XDG_CACHE_HOME": folder})


if __name__ == "__main__":
    main()
