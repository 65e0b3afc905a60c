import pytest


@pytest.fixture
def config():
    """A small study. Tests that keep its shapes share its compiled code."""
    return {
        "seed": 1,
        "replicates": 150,
        "methods": ["full_data", "complete_case", "mean"],
        "data": {"model": "normal", "n": 200, "mean": [0, 1, 2], "sd": [1, 2, 3], "correlation": 0.5},
        "missing": {"mechanism": "mar", "columns": ["x2", "x3"]},
        "grid": {"missing.rate": [0.1, 0.3]},
    }
