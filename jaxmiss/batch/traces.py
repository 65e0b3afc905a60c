"""Traced programs on disk. JAX caches compiled code, but each process must trace a kernel for a second to look it up.

A trace is named by all that can change it: this package's source, JAX's version and settings, the function with its
constants, and the arrays' shapes. Whatever holds a user's own code has no such name, and is traced every time.
"""

import dataclasses
import enum
import hashlib
import inspect
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxmiss import settings

MOST_TRACES = 1000  # of 10 to 500 kB each

_JITTED = type(jax.jit(abs))
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(settings.__file__).parent.rglob("*.py"))))).digest()


class _Foreign(Exception):
    """Something whose behaviour this package's source does not fix."""


def _own(module: str, name: str) -> str:
    """A closure is foreign too, since its name says nothing of what it holds."""
    if not module.startswith("jaxmiss.") or "<" in name:
        raise _Foreign
    return f"{module}:{name}"


def _described(value: Any) -> Any:
    """Nested lists of plain values, which are equal only for things that trace alike."""
    kind = type(value)
    if isinstance(value, jax.core.Tracer):
        return ["traced", value.shape, str(value.dtype), jax.typeof(value).weak_type]
    if value is None or kind in (bool, int, float, str, bytes, range, slice):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return ["array", value.shape, str(value.dtype), value.tobytes()]
    if kind in (tuple, list, dict):
        return [kind.__name__, *map(_described, value.items() if kind is dict else value)]
    if kind is partial:
        return ["partial", _described((value.func, value.args, value.keywords))]
    if inspect.ismethod(value):
        return ["method", _described((value.__func__, value.__self__))]
    if inspect.isfunction(value):  # by its code, since a wrapper can borrow another function's names
        return ["function", _own(value.__globals__.get("__name__", ""), value.__code__.co_qualname)]
    if kind is _JITTED:
        return _described(value.__wrapped__)
    name = _own(kind.__module__, kind.__qualname__)
    if isinstance(value, enum.Enum):
        return [name, value.value]
    if dataclasses.is_dataclass(kind):
        return [name, *(_described(getattr(value, field.name)) for field in dataclasses.fields(kind))]
    if isinstance(value, tuple) or hasattr(kind, "model_fields"):  # a NamedTuple, or a section of a config
        return [name, *map(_described, value)]
    raise _Foreign


def _path(call: Any) -> Path | None:
    folder = settings.own_cache()
    if folder is None or jax.default_backend() != "cpu" or jax.device_count() > 1:
        return None
    versions = jax.__version__, jaxlib.__version__, np.__version__
    try:
        identity = _SOURCE, versions, sorted(jax.config.values.items()), _described(call)
    except _Foreign:
        return None
    return folder / "traces" / hashlib.sha256(repr(identity).encode()).hexdigest()


def _traced(function: Callable[..., Any], leaves: list[Any], tree: Any) -> bytes:
    """The program from the traced `leaves` to those of the result, with the result's structure."""
    traced, structure = [j for j, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)], []

    def flat(*arrays: Any) -> list[Any]:
        given = dict(zip(traced, arrays, strict=True))
        arguments, options = jax.tree.unflatten(tree, [given.get(j, leaf) for j, leaf in enumerate(leaves)])
        results, own = jax.tree.flatten(function(*arguments, **options))
        structure.append(own)
        return results

    types = [jax.typeof(leaves[j]) for j in traced]
    shapes = [jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type) for own in types]
    return pickle.dumps((jax.export.export(jax.jit(flat))(*shapes).serialize(), structure[0]))


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(hashlib.sha256(content).digest() + content)
    Path(draft.name).replace(path)
    if len(paths := list(path.parent.iterdir())) > MOST_TRACES:
        for old in sorted(paths, key=os.path.getmtime)[: -MOST_TRACES // 2]:
            old.unlink()


def _stored(path: Path) -> bytes | None:
    """Nothing if the file is absent or damaged."""
    with suppress(OSError):
        content = path.read_bytes()
        return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None
    return None


def remembered(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for ``jax.jit``, with its trace from the user's cache if that has it."""

    def run(*arguments: Any, **options: Any) -> Any:
        if (path := _path((function, arguments, options))) is None:
            return function(*arguments, **options)
        leaves, tree = jax.tree.flatten((arguments, options))
        if (content := _stored(path)) is None:
            content = _traced(function, leaves, tree)
            with suppress(OSError):  # a full disk costs only time
                _store(path, content)
        program, structure = pickle.loads(content)
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        return jax.tree.unflatten(structure, jax.export.deserialize(program).call(*arrays))

    return run
