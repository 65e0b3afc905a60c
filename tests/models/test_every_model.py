"""One suite of invariances and of the common interface, run over every model."""

import dataclasses
import inspect
import pickle
from functools import cache
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxmiss as jm
from jaxmiss.models.multivariate.impute import METHODS
from jaxmiss.report import progress
from tests.models.every_model import AIR, COLUMNS, MODELS
from tests.oracles import assert_reproduced


def texts(data, change):
    return data.assign(**{name: change(data[name]) for name in data if data[name].dtype.kind not in "fi"})


def polars(data):
    import polars

    return polars.from_pandas(data)


def renamed(data):
    return texts(data, lambda column: "level " + column)


def with_unused_level(data):
    return texts(data, lambda column: pd.Categorical(column, ["unused", *sorted(set(column))]))


def as_objects(data):
    return data.astype(object).where(data.notna(), None)


def rearranged(data):
    """Empty rows added, rows shuffled, columns reversed and groups renamed."""
    groups = {name: "no. " + data[name].astype(str) for name in ("id", "subject", "Tree") if name in data}
    return data.assign(**groups).reindex(range(-2, len(data) + 2)).sample(frac=1, random_state=0).iloc[:, ::-1]


# Changes go together where they can, to spare fits.
SAME_ROWS = {
    "nullable, levels renamed, index duplicated": lambda d: renamed(d).convert_dtypes().set_axis(["row"] * len(d)),
    "None, unused level": lambda d: with_unused_level(d).assign(**as_objects(d.select_dtypes("number"))),
    "dict with pd.NA": lambda d: {name: [pd.NA if pd.isna(v) else v for v in d[name]] for name in d},
    "arrow": pa.Table.from_pandas,
} | ({"polars": polars} if find_spec("polars") else {})
REARRANGED = {"rearranged": rearranged}  # which can change a random method's draws
MOVED_BY_A_SHIFT = "^(?:Intercept|mean|midpoint|season)"  # season interacts with a shifted column
POOLED = "Ozone ~ Solar.R + Wind + Temp"
NO_COMPLETE_DATA_FORM = ("describe", "little_test", "ni_test", "ampute", "mixture", "censored", "bayes", "mode")
NOT_RESAMPLED = ("describe", "little_test", "ni_test", "ampute", "mice", "multiple_impute", *METHODS)
SLOW_TO_RESAMPLE = ("complete_case", "saem", "semiparametric", "mmrm", "bayes")
RESAMPLED_ELSEWHERE = ("logistic", "lmm", "glmm", "nlmm", "mode", "sensitivity")  # in their own files


def models(wanted=lambda name, model: True):
    names = [name for name, model in MODELS.items() if wanted(name, model)]
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[pytest.mark.optimized] * (n == "saem")) for n in names]
    )


@cache
def plain(name):
    return MODELS[name](MODELS[name].data)


def analysed(result):
    """Completed or amputed data as a fit."""
    if isinstance(result, jm.Imputations):
        return result.fit(jm.linear, POOLED)
    return jm.pairwise(result.dropna(subset="season"), COLUMNS) if isinstance(result, pd.DataFrame) else result


def figures(result):
    """Estimates and errors, in which a test's statistic counts as an estimate."""
    if isinstance(result := analysed(result), jm.Fit):
        return result.tidy()[["estimate", "std_error", "df"]]
    table = result.tidy() if isinstance(result, jm.TestResult) else result.predictors.sort_index()
    return table[["statistic", "df"]].rename(columns={"statistic": "estimate"}).assign(std_error=1.0)


def assert_same(found, expected, noise, label):
    scale = expected["std_error"].fillna(expected["estimate"].abs()).to_numpy()
    assert_allclose(found["estimate"] / scale, expected["estimate"] / scale, 1e-9, noise or 1e-4, err_msg=label)
    for column in ["std_error"] if noise else ["std_error", "df"]:
        assert_allclose(found[column], expected[column], noise / 2 or 1e-4, err_msg=label)


def by_row(result):
    """All that the result gives for each row."""
    if isinstance(result, pd.DataFrame | jm.Imputations):
        return {"rows": (result if isinstance(result, pd.DataFrame) else result[1])[COLUMNS].apply(pd.to_numeric)}
    names = ["resid", "outlier_probability", "rows", *["weights"] * hasattr(result, "effective_size")]
    found = {name: values for name in names if (values := getattr(result, name, None)) is not None}
    predicts = hasattr(result, "predict") and "data" in inspect.signature(result.predict).parameters
    return found | ({"predict": result.predict()} if predicts else {})


@models()
def test_the_same_data_give_the_same_answer(name):
    model, expected, rows = MODELS[name], figures(plain(name)), by_row(plain(name))
    for label, change in (SAME_ROWS | REARRANGED).items():
        data, noise = change(model.data), model.noise * (label in REARRANGED)
        found = model(data)
        assert_same(figures(found), expected, noise, label)
        index = data.index if isinstance(data, pd.DataFrame) else model.data.index
        for kind, values in by_row(found).items():
            assert values.index.equals(index), (label, kind)
            if not noise:
                values = values.loc[model.data.index] if label in REARRANGED else values
                assert_allclose(values.astype(float), rows[kind].astype(float), 1e-4, 1e-4, err_msg=f"{label}: {kind}")


@models(lambda name, model: model.formula.count("+") > 1 and name != "saem")  # whose second program compiles for long
def test_the_order_of_terms_changes_nothing(name):
    model = MODELS[name]
    response, terms = model.formula.split(" ~ ")
    found = model(model.data, f"{response} ~ {' + '.join(terms.split(' + ')[::-1])}")
    assert_same(*(figures(fit).sort_index() for fit in (found, plain(name))), model.noise, "reversed")


def assert_predictions_follow(name, fit, columns, unit, shift):
    model = MODELS[name]
    if model.formula and hasattr(fit, "predict"):
        unit, shift = (unit, shift) if model.formula.split()[0] in columns else (1, 0)
        expected = plain(name).predict()
        assert_allclose((fit.predict() - shift) / unit, expected, atol=(model.noise or 1e-4) * expected.std())


@models()
def test_units_scale_the_answer(name):
    model, expected = MODELS[name], figures(plain(name))
    for unit in 1e-8, 1e11:
        fit = model(model.data.assign(**{column: model.data[column] * unit for column in model.measures}))
        found = figures(fit)
        powers = (np.log(np.abs(found["estimate"] / expected["estimate"])) / np.log(unit)).round()
        found[["estimate", "std_error"]] = found[["estimate", "std_error"]].div(unit**powers, axis=0)
        assert_same(found, expected, model.noise * (name in ("saem", "bayes")), str(unit))
        assert_predictions_follow(name, fit, model.measures, unit, 0)


@models(lambda _, model: model.shifted != ())
def test_a_shift_moves_only_the_locations(name):
    model = MODELS[name]
    columns = model.shifted or model.measures
    fit = model(model.data.assign(**{column: model.data[column] + 1e6 for column in columns}))
    found, expected = figures(fit), figures(plain(name))
    still = ~found.index.get_level_values(0).str.contains(MOVED_BY_A_SHIFT)
    assert_same(found[still], expected[still], model.noise * (name in ("saem", "bayes")), "shifted")
    assert_predictions_follow(name, fit, columns, 1, 1e6)


@models()
def test_the_result_and_the_caller_s_frame_leave_each_other_alone(name):
    model = MODELS[name]
    data = model.data.copy()
    result = model(data)
    pd.testing.assert_frame_equal(data, model.data)
    for column in data:
        data.loc[:, column] = data[column].iloc[0]
    pd.testing.assert_frame_equal(figures(result), figures(plain(name)))
    for values, expected in zip(by_row(result).values(), by_row(plain(name)).values(), strict=True):
        assert values.equals(expected)


@models(lambda name, model: model.data is AIR and name not in NO_COMPLETE_DATA_FORM)
def test_with_nothing_missing_it_is_the_complete_data_answer(name):
    model, data = MODELS[name], AIR.dropna()
    result = model(data)
    if isinstance(result, pd.DataFrame):
        return pd.testing.assert_frame_equal(result, data)
    fit = analysed(result)
    if model.formula or isinstance(result, jm.Imputations):
        formula = (model.formula or POOLED).replace("Solar.R", "Solar")
        peer = smf.logit if model.function is jm.logistic else smf.ols
        plain = peer(formula, data.rename(columns={"Solar.R": "Solar"})).fit(disp=0)
        expected = pd.DataFrame([plain.params, plain.bse]).T.rename({"Solar": "Solar.R"}).loc[list(fit.terms)]
    else:
        expected = pd.DataFrame([data[COLUMNS].mean(), data[COLUMNS].sem(ddof=int(name != "normal"))]).T
    assert_allclose(fit.tidy().iloc[: len(expected), :2], expected, rtol=1e-5)


@pytest.mark.parametrize(("name", "delta"), [("mice", {"Ozone": 0}), ("sensitivity", 0)])
def test_a_delta_of_zero_changes_nothing(name, delta):
    pd.testing.assert_frame_equal(figures(MODELS[name](MODELS[name].data, delta=delta)), figures(plain(name)))


@models()
def test_infinite_values_are_refused_by_name(name):
    model = MODELS[name]
    column = next((column for column in model.measures if column in model.formula), model.measures[0])
    column = "Temp" if name == "ampute" else column
    with pytest.raises(jm.InputError, match=f"'{column}' is infinite in row 3"):
        model(model.data.assign(**{column: model.data[column].astype(float).mask(model.data.index == 3, np.inf)}))


@models()
def test_a_wrong_argument_is_an_input_error(name):
    model = MODELS[name]
    options = inspect.signature(jm.sensitivity if name == "sensitivity" else model.function).parameters
    for option in [option for option in options if option not in ("formula", "data", "fit")]:
        with pytest.raises(jm.InputError):
            model(model.data, **{option: object()})
            pytest.fail(f"{option} took anything")
    with pytest.raises(jm.InputError, match="read_table"):
        model("data.csv")
    if model.formula:
        with pytest.raises(jm.InputError, match="first"):
            model.function(model.data, model.formula)


def test_arguments_have_the_same_names_and_defaults():
    defaults = {"seed": 0, "alpha": 0.05, "progress": None, "columns": None, "grouping": None, "kind": None}
    functions = {model.function for model in MODELS.values()} | {jm.sensitivity, jm.maximize}
    for function in functions - {MODELS["sensitivity"].function, jm.sensitivity, jm.maximize}:
        names = list(inspect.signature(function).parameters)
        assert names[0] == "data" or names[:2] == ["formula", "data"], function
    for name in MODELS:
        if not isinstance(plain(name), pd.DataFrame):
            members = inspect.getmembers(type(plain(name)), inspect.isfunction)
            functions |= {method for label, method in members if not label.startswith("_")}
    for function in functions:
        for option in inspect.signature(function).parameters.values():
            assert option.name not in ("random_state", "key", "conf_level", "level", "max_iter", "tol", "newdata")
            if option.name in defaults and option.default is not option.empty:
                own = option.name == "kind" and function.__name__ != "plot"
                assert own or option.default == defaults[option.name], (function, option)


def assert_is_a_result(result):
    assert result.status in ("ok", "boundary", "unreliable", "not_converged", "not_identified")
    assert isinstance(result.notes, tuple) and all(note in result.summary() for note in result.notes)
    assert repr(result) == result.summary() == pickle.loads(pickle.dumps(result)).summary()
    assert result._repr_html_().startswith("<div")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.status = "changed"


@models(lambda _, model: model.function not in (jm.impute, jm.ampute))
def test_the_common_interface(name):
    result, fit = plain(name), analysed(plain(name))
    assert_is_a_result(result)
    assert_is_a_result(fit)
    assert result.status == "ok"
    if hasattr(result, "plot"):
        assert result.plot().axes
        with pytest.raises(jm.InputError, match="Choose from"):
            result.plot("?")
    if not isinstance(fit, jm.Fit):
        return
    table = fit.tidy()
    assert list(table)[:7] == ["estimate", "std_error", "statistic", "df", "p_value", "conf_low", "conf_high"]
    assert (table.index.name, tuple(table.index)) == ("term", fit.terms)
    assert_allclose(
        table[["estimate", "std_error", "statistic", "p_value"]].T, [fit.params, fit.bse, fit.tvalues, fit.pvalues]
    )
    assert_allclose(np.diagonal(fit.cov_params()), fit.bse**2)
    if name != "semiparametric":  # whose errors are the bootstrap's
        assert (table["conf_low"] < table["estimate"]).all()
        assert (fit.conf_int(0.01)["conf_high"] > table["conf_high"]).all()
    assert len(fit.plot("coefficients").axes) == 1
    params = fit.params
    params.iloc[0] = 0
    pd.testing.assert_frame_equal(fit.tidy(), table)
    if MODELS[name].formula:
        assert_allclose(fit.contrast(fit.terms[-1]).params, fit.params.iloc[-1])
    if hasattr(fit, "resid"):
        response = MODELS[name].data[fit.formula.split()[0]]
        assert_allclose(fit.fittedvalues + fit.resid, response.where(fit.resid.notna()), atol=1e-9)
        assert fit.resid.count() == fit.nobs
        assert_allclose(fit.predict(MODELS[name].data.dropna()), fit.predict()[MODELS[name].data.dropna().index])
    if "interval" in inspect.signature(getattr(fit, "predict", fit.tidy)).parameters:
        limits = fit.predict(rows := MODELS[name].data.dropna().iloc[:5], interval="confidence")
        assert ((limits["conf_low"] < fit.predict(rows)) & (limits["prediction"] < limits["conf_high"])).all()
    if hasattr(fit, "components"):
        assert (fit.components.index.name, fit.components.columns[0]) == ("component", "estimate")
    if name in ("lmm", "glmm", "nlmm"):
        pd.testing.assert_series_equal(fit.predict(population=np.True_), fit.predict(population=True))


def test_what_is_derived_from_a_fit_is_a_result_too():
    imputations, lmm = plain("mice"), plain("lmm")
    for result in (
        imputations.compare(jm.linear, POOLED),
        jm.from_long(imputations.long()),
        jm.compare(lmm, plain("mmrm")),
        lmm.ls_means("season"),
        lmm.f_test("x"),
        plain("sensitivity").tipping(arm="dose1", points=3),
        plain("shared_parameter").grid([0, 1]),
    ):
        assert_is_a_result(result)
    assert "data:image/svg+xml" in plain("censored").to_html()
    assert "statistic" in plain("little_test").to_html()


@models(lambda name, _: name not in (*NOT_RESAMPLED, *SLOW_TO_RESAMPLE, *RESAMPLED_ELSEWHERE))
def test_the_bootstrap_agrees_with_the_standard_errors(name, faithful):
    fit = plain(name)
    if name == "censored":  # the model's error holds only if the lifetimes are exponential
        fit = jm.censored_exponential({"time": np.random.default_rng(0).exponential(size=200), "event": [1] * 200})
    if name == "mixture":
        fit = jm.mixture(faithful.iloc[:250])
    draws = pickle.loads(pickle.dumps(fit)).bootstrap(32 if MODELS[name].formula else 400, seed=1)
    assert (draws.index.name, tuple(draws)) == ("replicate", fit.terms)
    assert (np.abs(draws.mean() - fit.params) < draws.std()).all()
    if MODELS[name].formula:  # real data need not follow the model that its own errors assume
        assert 0.5 < (draws.std() / fit.bse).median() < 2
    else:
        term = next(term for term in fit.terms if term.startswith("mean"))
        assert draws[term].std() == pytest.approx(fit.bse[term], rel=0.2)
    assert_reproduced(fit.bootstrap(few := len(draws) // 6, seed=1), draws.iloc[:few])


def test_progress_shows_on_long_work_if_asked(capsys, monkeypatch):
    runs = {
        "Refits": lambda **options: plain("normal").bootstrap(100, **options),
        "Sweeps": lambda **options: MODELS["mice"](AIR, **options),
        "Draws": lambda **options: MODELS["bayes"](AIR, **options),
        "Fits": lambda **options: plain("mice").fit(jm.listwise, columns=COLUMNS, **options),
    }
    for label, run in runs.items():
        for patience, asked, shown in (0, True, True), (0, False, False), (np.inf, True, False):
            monkeypatch.setattr(progress, "PATIENCE", patience)
            run(progress=asked)
            assert (label in capsys.readouterr().err) == shown


def test_coefficients_of_unlike_sizes_each_get_a_scale():
    ax = MODELS["linear"](AIR.assign(Wind=AIR["Wind"] * 1e6)).plot("coefficients").axes[0]
    assert_allclose([np.abs(segment[:, 0]).max() for segment in ax.collections[0].get_segments()], 1)
    assert "e-0" in ax.child_axes[0].get_yticklabels()[2].get_text()


def test_names_stay_text(air):
    fit = jm.listwise(air.set_axis(["<b>", "$x^", "$", "=1+1"], axis=1))
    assert "<b>" not in fit._repr_html_() + fit.to_html()
