"""Mixed models on frames. The modules that need SciPy's sparse matrices or optimisers load on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
