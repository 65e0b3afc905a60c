"""A kernel over a few large inputs, such as imputations, each of which is built only when its turn comes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.devices import available_memory, on_cpu, worker_count
from jaxmiss.batch.replicates import Blocked, block_size, no_wider_than
from jaxmiss.batch.runner import program, run_in_order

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
    hasty: bool = False,
) -> Any:
    """Stack ``kernel(key, item(i), shared)`` for i below `count`, telling `advance` how many more are done.

    On a CPU the block size does not depend on `count`, so neither does any result nor the compiled code.
    """
    size = no_wider_than(count, block_size(bytes_per_item))
    size = min(size, CPU_LANES) if on_cpu() else size
    blocked, shared = Blocked(kernel, size, size), jax.device_put(jax.tree.map(np.asarray, shared))

    def arguments(start: int) -> tuple[Any, ...]:
        own = [item(i) for i in range(start, min(start + blocked.span, count))]
        own += own[-1:] * (blocked.span - len(own))
        return raw_key, np.int64(start), jax.tree.map(lambda *parts: np.stack(parts), *own), shared

    first = arguments(0)
    run, workers = program(blocked, *first, hasty=hasty), worker_count()
    if bytes_per_item * workers > 1 << 30:
        workers = int(np.clip(MEMORY_SHARE * available_memory() // run.bytes_needed, 1, workers))
    blocks, starts = [], range(0, count, blocked.span)
    results = run_in_order(lambda start: jax.device_get(run(*(arguments(start) if start else first))), starts, workers)
    for start, block in zip(starts, results, strict=True):
        blocks.append(block)
        advance(min(blocked.span, count - start))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)
