"""Logistic regression with missing covariates as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.extras import MissingExtra, advice
from jaxmiss.models.regression.fitting import logistic

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise MissingExtra(f"LogisticClassifier needs {advice('sklearn')}") from error


class LogisticClassifier(ClassifierMixin, BaseEstimator):
    """A binary classifier that accepts NaN in `X`, when fitting and when predicting.

    The parameters are those of `jm.logistic`, but the weak penalty is on by default, so that separable classes have a
    fit. After `fit`, ``result_`` holds the whole `Fit`.
    """

    def __init__(self, method: str = "auto", penalty: bool | float = True, seed: int = 0) -> None:
        self.method, self.penalty, self.seed = method, penalty, seed

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.classifier_tags.multi_class = True, False
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=float, ensure_all_finite="allow-nan")
        check_classification_targets(y)
        if type_of_target(y, input_name="y") != "binary":
            raise InputError("Only binary classification is supported.")
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y holds only one class.")
        if len(empty := np.flatnonzero(np.isnan(X).all(0))):
            raise InputError(f"The columns of X at positions {empty.tolist()} hold only NaN.")
        frame = pd.DataFrame(X).add_prefix("x")
        options = {"method": self.method, "penalty": self.penalty, "seed": self.seed, "bootstrap": 0}
        self.result_ = logistic("y ~ .", frame.assign(y=codes), **options)  # type: ignore[arg-type]
        coefficients = self.result_.params.fillna(0.0).to_numpy()
        self.intercept_, self.coef_ = coefficients[:1], coefficients[None, 1:]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=float, ensure_all_finite="allow-nan", reset=False)
        event = self.result_.predict(pd.DataFrame(X).add_prefix("x")).to_numpy()
        return np.column_stack([1 - event, event])

    def predict(self, X: Any) -> np.ndarray:
        likelier = self.predict_proba(X).argmax(1)
        return self.classes_[likelier]
