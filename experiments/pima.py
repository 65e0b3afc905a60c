"""The real-data analysis of Liu and Shi's article, on the Pima diabetes data: their patients' data are not public."""

from pathlib import Path

import pandas as pd

import jaxmiss as jm

FORMULA = "type ~ ."
FITS = {
    "complete cases": {"method": "complete_case"},
    "exact": {"method": "exact"},
    "SAEM": {"method": "saem"},
    "SAEM, NI-": {"mechanism": "ni"},
    "semiparametric": {"method": "semiparametric"},
}

if __name__ == "__main__":
    pima = jm.read_table(Path(__file__).parents[1] / "tests" / "data" / "pima.csv")
    print(jm.ni_test(FORMULA, pima), end="\n\n")
    fits = {name: jm.logistic(FORMULA, pima, **options) for name, options in FITS.items()}
    print(pd.DataFrame({name: fit.params for name, fit in fits.items()}).round(4).to_string())
    print(
        pd.DataFrame({name: fit.bse for name, fit in fits.items()}).round(4).rename_axis("standard error").to_string()
    )
    accuracy = {name: ((fit.predict() > 0.5) == (pima["type"] == "Yes")).mean() for name, fit in fits.items()}
    print("\nAccuracy in the sample", pd.Series(accuracy).round(3).to_string(), sep="\n")
    print(f"\n{fits['exact'].select()}")
