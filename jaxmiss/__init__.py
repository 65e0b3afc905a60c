"""Statistics with incomplete data on JAX.

Importing the package turns on JAX's float64 mode and its on-disk compilation cache. The public names are
listed in ``__init__.pyi`` and load on first use, so the command line starts without pandas.
"""

import lazy_loader

from jaxmiss.settings import configure_jax

configure_jax()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
