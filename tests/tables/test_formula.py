import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm
from jaxmiss.tables.formula.model_frame import Binder, Coder, Formula, bind


def table(seed, n=60):
    rng = np.random.default_rng(seed)
    numbers = {name: rng.uniform(1, 5, n) for name in ["y", "x", "z", "a b", "体重"]}
    levels = {"g": rng.choice(list("bca"), n), "k": rng.choice([2, 10, 30], n), "flag": rng.random(n) < 0.5}
    return pd.DataFrame(numbers | levels | {"h": pd.Categorical(rng.choice(["lo", "hi"], n), ["lo", "hi"])})


def compiled(text, frame):
    formula = Formula(text, frame)
    coder = Coder(frame, formula.covariates)
    binder = Binder(coder, coder(frame, formula.covariates), frame.dtypes)
    design, columns = bind(formula, binder)

    def matrix(new):
        return jax.jit(lambda raw, state: design.matrix(raw, len(new), state, jnp))(
            coder(new, formula.covariates), binder.state
        )

    return matrix, [column.name for column in columns]


@pytest.mark.parametrize(
    "terms",
    [
        "x*g + flag + C(k)",
        "g*h*x",
        "0 + g:h + x:z",
        "g/x + h:z - 1",
        "g:h + C(flag)",
        "(x + z + g)**2 - x:z",
        "log(x) + np.sqrt(z) + I(x**2 / z) + {-x + 1} + exp(z - 3) + I(x > 3) + I(g == 'b')",
        "center(x) * scale(z) + I(center(x) ** 2)",
        "poly(x, 3):g + poly(z, 2, raw=True)",
        "bs(x, df=5, lower_bound=0, upper_bound=6) + cr(z, df=4, constraints='center')",
        "bs(x, knots=[2, 3], degree=1, lower_bound=0, upper_bound=6):h",
        "C(g, contr.sum) * C(k, contr.treatment(10))",
        "`a b` + log(`a b`) + 体重",
    ],
)
def test_matrix_and_names_are_formulaics_on_old_and_new_rows(terms):
    matrix, names = compiled(f"y ~ {terms}", table(0))
    expected = formulaic.model_matrix(terms, table(0))
    assert names == list(expected.columns)
    assert_allclose(matrix(table(0)).T, expected.to_numpy(float), atol=1e-9)
    assert_allclose(
        matrix(table(1, 300)).T, expected.model_spec.get_model_matrix(table(1, 300)).to_numpy(float), atol=1e-9
    )


def test_a_centre_is_frozen_on_the_observed_values():
    frame = table(0).assign(x=lambda d: d["x"].mask(d.index < 10))
    assert_allclose(compiled("y ~ center(x)", frame)[0](table(0))[1], table(0)["x"] - frame["x"].mean())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ open('ran', 'w')", "cannot call 'open'"),
        ("y ~ {__import__('os').mkdir('ran')}", "cannot call"),
        ("y ~ np.save('ran', x)", "cannot call 'np.save'"),
        ("y ~ poly(x, degree=open('ran', 'w'))", "plain numbers"),
        ("y ~ I([i for i in x])", "only arithmetic"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y ~ X", "Did you mean 'x'"),
        ("y ~ I(x^2)", r"x\*\*2"),
        ("y ~ log(x - 3)", "not finite.*where x ="),
        ("y ~ log(g)", "arithmetic on a category"),
        ("y ~ C(g, contr.treatment('d'))", "Unknown level"),
        ("y ~ log(poly(x, 2))", "several columns"),
        ("y ~ x + (1 | g)", "Random effects"),
        ("x + z", "one response"),
        ("y ~ x +", "Cannot read"),
        ("y ~ y + x", "both sides"),
        ("y ~ (x + z + g)**50", "more than 5,000 terms"),
        ("y ~ " + "*".join(f"log(x + {j})" for j in range(30)), "more than 5,000 terms"),
        ("y ~ I(" + "-" * 80 + "x)", "nested more than"),
    ],
)
def test_what_is_not_listed_is_refused_and_never_run(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jm.InputError, match=message):
        compiled(text, table(0))
    assert not list(tmp_path.iterdir())
