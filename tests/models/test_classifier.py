import numpy as np
import pandas as pd
from sklearn.utils.estimator_checks import check_estimator

import jaxmiss as jm
from tests import oracles


def test_passes_the_estimator_checks():
    results = check_estimator(jm.LogisticClassifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_is_the_library_fit_and_accepts_gaps():
    pima = pd.read_csv(oracles.DATA / "pima.csv")
    x = pima.drop(columns="type")
    classifier = jm.LogisticClassifier(penalty=False).fit(x, pima["type"])
    np.testing.assert_allclose(classifier.predict_proba(x)[:, 1], jm.logistic("type ~ .", pima).predict())
    assert classifier.score(x, pima["type"]) > pima["type"].eq("No").mean() + 0.05
