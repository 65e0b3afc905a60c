"""Statistics with incomplete data on JAX.

Importing the package turns on JAX's float64 mode and its on-disk compilation cache. The public names are
listed in ``__init__.pyi`` and load on first use, so the command line starts without pandas.
"""

from importlib.util import find_spec as _find_spec

import lazy_loader

from jaxmiss.settings import configure_jax

configure_jax()

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
if _find_spec("sklearn") is None:  # help() and `import *` load every name that is listed
    __all__.remove("LogisticClassifier")


def __dir__() -> list[str]:
    return list(__all__)
