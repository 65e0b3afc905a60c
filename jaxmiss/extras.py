"""Optional libraries, and the error that says how to install them."""

import importlib
from typing import Any

from jaxmiss.errors import InputError

# As in pyproject.toml. A command that names them works however jaxmiss itself was installed.
PACKAGES = {
    "arviz": '"arviz>=0.20"',
    "cluster": '"distributed>=2025.1"',
    "cuda": '"jax[cuda13]"',
    "files": '"pyreadstat>=1.3" "python-calamine>=0.12"',
    "sklearn": '"scikit-learn>=1.6"',
}


class MissingExtra(InputError, ImportError):
    """A feature's extra is not installed."""


def advice(extra: str) -> str:
    return f"the extra {extra!r}. Install it with: pip install {PACKAGES[extra]}"


def optional(module: str, extra: str, feature: str) -> Any:
    """Import a `module` that the `feature` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(f"{feature} needs {advice(extra)}") from error
