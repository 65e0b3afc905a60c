"""Calling a kernel once, compiled in haste if its work is so small that optimising would take longer than running.

Haste changes the rounding, so it depends on the input's size alone: the same call always gives the same bits.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxmiss.batch.devices import on_cpu
from jaxmiss.batch.traces import remembered

LITTLE_WORK = 300_000  # rows times columns squared, which takes optimised code some milliseconds


def is_small(table: Any, times: float = 1) -> bool:
    """Whether to be hasty with a model of `table` (rows, columns) that is fitted so many `times`."""
    return table.size * table.shape[-1] * times < LITTLE_WORK


def compiler_options(hasty: bool) -> dict[str, Any] | None:
    """On a CPU, hasty code compiles about five times as fast, and runs up to as much slower."""
    if not (hasty and on_cpu()):
        return None
    older_generator = {"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else {}
    return {"xla_backend_optimization_level": 0} | older_generator


@lru_cache(maxsize=256)
def _jitted(function: Callable[..., Any], hasty: bool, places: tuple[int, ...], names: tuple[str, ...]) -> Any:
    options = compiler_options(hasty)
    return jax.jit(remembered(function), static_argnums=places, static_argnames=names, compiler_options=options)


def _is_constant(argument: Any) -> bool:
    arrays = (isinstance(leaf, np.ndarray | np.generic | jax.Array) for leaf in jax.tree.leaves(argument))
    return not (isinstance(argument, float) or any(arrays))


def call(function: Callable[..., Any], *arguments: Any, hasty: bool = False, **options: Any) -> Any:
    """`function`'s result in NumPy. Floats and whatever holds an array are traced; all else is compiled in."""
    places = tuple(place for place, argument in enumerate(arguments) if _is_constant(argument))
    names = tuple(name for name, option in options.items() if _is_constant(option))
    return jax.device_get(_jitted(function, hasty, places, names)(*arguments, **options))
