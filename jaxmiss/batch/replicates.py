"""Replicates in blocks under vmap.

Replicate i always has the key ``fold_in(stream, i)`` and the place i mod size in a block whose size depends
only on the data's shape. Its result is therefore the same to the last bit however the work is divided.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.batch.runner import on_cpu, program, run_in_order, worker_count
from jaxmiss.kernels.numerics.mapping import map_in_batches

CPU_BLOCK_BYTES = 1 << 22
ACCELERATOR_BLOCK_BYTES = 1 << 30


def stream(*identity: Any) -> np.ndarray:
    """The raw key of the random stream that these JSON values name."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()
    return np.frombuffer(digest[:8], "<u4").astype(np.uint32)


def block_size(bytes_per_replicate: int) -> int:
    """Replicates per block: a power of two that fits the cache of a CPU or fills an accelerator."""
    budget, most = (CPU_BLOCK_BYTES, 64) if on_cpu() else (ACCELERATOR_BLOCK_BYTES, 8192)
    return min(most, 1 << max(0, (budget // bytes_per_replicate).bit_length() - 1))


@dataclass(frozen=True)
class Blocked:
    """``kernel(key, item, shared)`` over the replicates start, ..., start + size - 1, `lanes` at a time."""

    kernel: Callable[[Array, Any, Any], Any]
    size: int
    lanes: int

    def __call__(self, raw_key: Array, start: Array, items: Any, shared: Any) -> Any:
        key = jax.random.wrap_key_data(raw_key, impl="threefry2x32")

        def one(inputs: tuple[Array, Any]) -> Any:
            return self.kernel(jax.random.fold_in(key, inputs[0]), inputs[1], shared)

        return map_in_batches(one, (start + jnp.arange(self.size), items), self.lanes)


def replicate(
    kernel: Callable[[Array, Any, Any], Any],
    shared: Any,
    count: int,
    raw_key: np.ndarray,
    bytes_per_replicate: int,
    items: np.ndarray | None = None,
) -> Any:
    """Stack the results of `count` replicates of `kernel`: on the same `shared` arrays, and one of `items` each."""
    size = block_size(bytes_per_replicate)
    shared = jax.device_put(shared)

    def arguments(start: int) -> tuple[Any, ...]:
        own = None if items is None else items.take(range(start, start + size), axis=0, mode="clip")
        return raw_key, np.int64(start), own, shared

    run = program(Blocked(kernel, size, size), *arguments(0))
    blocks = run_in_order(lambda start: jax.device_get(run(*arguments(start))), range(0, count, size), worker_count())
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)
