"""Tracing a user's JAX function once, so that a study runs exactly the code that its folder records."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxmiss.errors import InputError


def name_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def describe(settings: dict[str, Any]) -> dict[str, Any]:
    """A user function's settings as JSON values. Any that is an object is covered by the fingerprint instead."""
    return json.loads(json.dumps(settings, default=lambda v: v.tolist() if hasattr(v, "tolist") else name_of(v)))


class Traced:
    """``function(key, *arguments)``, traced for arguments of the given shapes.

    `fingerprint` is a hash of the traced computation, so it covers the helpers, closures and global values that
    the function reads, and ignores comments and names.
    """

    def __init__(self, name: str, function: Callable[..., Any], *shapes: Any) -> None:
        def fresh(key: Array, *arguments: Any) -> Any:  # JAX remembers traces by function; globals may have changed
            return function(key, *arguments)

        self._function = jax.jit(fresh)
        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        try:
            traced = self._function.trace(key, *shapes)
            code = traced.lower(lowering_platforms=("cpu",)).as_text()
        except InputError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise InputError(
                f"The function {name!r} failed under jax.jit with {reason} It must use jax.numpy, keep array shapes "
                "fixed (mask rows instead of dropping them), and not branch on values."
            ) from error
        if "python_cpu_callback" in code or "python_callback" in code:
            raise InputError(
                f"The function {name!r} calls back into Python, where a study cannot tell if the code has changed. "
                "Write it in JAX alone, and remove any jax.debug.print."
            )
        self.output = traced.out_info
        self.fingerprint = hashlib.sha256(f"{jax.tree.structure(self.output)}{code}".encode()).hexdigest()

    def __call__(self, key: Array, *arguments: Any) -> Any:
        return self._function(key, *arguments)
