"""The six simulation tables of Liu and Shi's article on SAEM, and two checks of validity.

python experiments/saem_tables.py [FOLDER] [REPLICATES]
"""

import sys
from pathlib import Path

import jaxmiss as jm

CONFIGS = Path(__file__).parents[1] / "configs"
RATE, MECHANISM = "missing.rate", "missing.mechanism"


def show(title, table, value, rows, columns, digits=3):
    cells = table.pivot_table(value, rows, columns, sort=False)
    print(f"\n{title}\n{cells.round(digits).to_string()}", flush=True)


def slopes(summary):
    return summary[summary["term"] != "Intercept"]


def failures(summary, rows):
    summary = summary.assign(doubtful=summary["n_failed"] + summary["n_unreliable"])
    show("Failed replicates", summary, "n_failed", rows, RATE, 0)
    show("Failed or unreliable replicates", summary, "doubtful", rows, RATE, 0)


def mechanisms(study):
    summary, rows = study.summary, ["method", MECHANISM]
    saem = summary[summary["method"] == "saem"]
    show("Table 1. Standard errors of SAEM's estimates", saem, "empirical_se", [RATE, MECHANISM], "term")
    show("Table 2. Accuracy in the sample", summary, "accuracy", rows, RATE, 4)
    show("Accuracy on new rows", summary, "test_accuracy", rows, RATE, 4)
    show("Standard error, mean over slopes", slopes(summary), "empirical_se", rows, RATE)
    show("Relative error, mean over slopes", slopes(summary), "relative_error", rows, RATE)
    show("Coverage, mean over coefficients", summary, "coverage", rows, RATE)
    failures(summary, rows)


def semiparametric(study):
    summary = study.summary
    both = summary[summary["method"].isin(["saem", "semiparametric"])]
    show("Table 3. Accuracy in the sample", summary, "accuracy", "method", RATE, 4)
    show("Accuracy on new rows", summary, "test_accuracy", "method", RATE, 4)
    show("Table 4. Standard errors below 20%", both[both[RATE] < 0.2], "empirical_se", [RATE, "method"], "term")
    show("Table 5. Standard errors from 20%", both[both[RATE] >= 0.2], "empirical_se", [RATE, "method"], "term")
    show("Table 6. Milliseconds per fit", study.timing.eval("ms = 1000 * seconds"), "ms", "method", RATE, 1)
    show("Standard error, mean over slopes", slopes(summary), "empirical_se", "method", RATE)
    sums = (
        slopes(summary)
        .eval("product = (truth + bias) * truth\nsquare = truth ** 2")
        .groupby(["method", RATE], sort=False)
    )
    ratio = sums[["product", "square"]].sum().eval("ratio = product / square").reset_index()
    show("Mean slopes as a multiple of the truth", ratio, "ratio", "method", RATE)
    failures(summary, "method")


def validity(study):
    for measure in ("bias", "bias_mcse", "coverage"):
        show(measure, study.summary, measure, "method", "term")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "results")
    replicates = int(sys.argv[2]) if len(sys.argv) > 2 else None
    tables = {"coverage": validity, "ni_bias": validity, "mechanisms": mechanisms, "semiparametric": semiparametric}
    for name, print_tables in tables.items():
        print(f"\n=== configs/saem_{name}.toml")
        print_tables(jm.run_study(CONFIGS / f"saem_{name}.toml", folder / f"saem_{name}", replicates=replicates))
