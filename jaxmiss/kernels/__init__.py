"""Pure JAX functions from arrays to named tuples. They never raise on data, and work under jit and vmap."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
