"""A kernel over a few large inputs, such as imputations, each of which is built only when its turn comes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import Blocked, block_size
from jaxmiss.batch.runner import on_cpu, program, run_in_order, worker_count

CPU_LANES = 5  # the usual numbers of imputations are multiples of it
MEMORY_SHARE = 0.5


def over_items(
    kernel: Callable[[Array, Any, Any], Any],
    item: Callable[[int], Any],
    shared: Any,
    count: int,
    raw_key: np.ndarray,
    bytes_per_item: int,
    advance: Callable[[int], None] = lambda _: None,
    brief: bool = False,
) -> Any:
    """Stack ``kernel(key, item(i), shared)`` for i below `count`, telling `advance` how many more are done.

    On a CPU the block size does not depend on `count`, so neither does any result nor the compiled code.
    """
    size = min(block_size(bytes_per_item), CPU_LANES if on_cpu() else 1 << (count - 1).bit_length())
    shared = jax.device_put(jax.tree.map(np.asarray, shared))

    def arguments(start: int) -> tuple[Any, ...]:
        own = [item(i) for i in range(start, min(start + size, count))]
        own += own[-1:] * (size - len(own))
        return raw_key, np.int64(start), jax.tree.map(lambda *parts: np.stack(parts), *own), shared

    first = arguments(0)
    run, workers = program(Blocked(kernel, size, size), *first, brief=brief), worker_count()
    if bytes_per_item * workers > 1 << 30:
        import psutil

        workers = int(np.clip(MEMORY_SHARE * psutil.virtual_memory().available // run.bytes_needed, 1, workers))
    blocks, starts = [], range(0, count, size)
    results = run_in_order(lambda start: jax.device_get(run(*(arguments(start) if start else first))), starts, workers)
    for start, block in zip(starts, results, strict=True):
        blocks.append(block)
        advance(min(size, count - start))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)
