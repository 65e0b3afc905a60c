"""Compiling in haste, for work so small that optimising its code would take longer than running it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax

from jaxmiss.batch.devices import on_cpu


def compiler_options(hasty: bool) -> dict[str, Any] | None:
    """On a CPU, hasty code compiles about five times as fast, and runs up to as much slower."""
    if not (hasty and on_cpu()):
        return None
    older_generator = {"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else {}
    return {"xla_backend_optimization_level": 0} | older_generator


@lru_cache(maxsize=64)
def jitted(function: Callable[..., Any], hasty: bool, static: int = 1) -> Callable[..., Any]:
    """`function` under jit, with its first `static` arguments static."""
    return jax.jit(function, static_argnums=range(static), compiler_options=compiler_options(hasty))
