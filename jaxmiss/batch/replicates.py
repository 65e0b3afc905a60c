"""Replicates in blocks under vmap.

Replicate i always has the key ``fold_in(stream, i)`` and the place i mod size in a block whose size depends
only on the data's shape. Its result is therefore the same to the last bit however the work is divided.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxmiss.batch.devices import available_memory, description, is_out_of_memory, on_cpu, worker_count
from jaxmiss.batch.runner import program, run_in_order
from jaxmiss.errors import InputError
from jaxmiss.kernels.numerics.mapping import map_in_batches

CPU_BLOCK_BYTES = 1 << 22
ACCELERATOR_BLOCKS = 64  # a block's estimated size is this share of the memory; several are in flight
CPU_ITEMS = 5  # the usual numbers of imputations are multiples of it
MEMORY_SHARE = 0.5

Kernel = Callable[[Array, Any, Any], Any]


def stream(*identity: Any) -> np.ndarray:
    """The raw key of the random stream that these JSON values name."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()
    return np.frombuffer(digest[:8], "<u4").astype(np.uint32)


def block_size(bytes_per_replicate: int) -> int:
    """Replicates per block: a power of two that fits the cache of a CPU or fills an accelerator."""
    budget, most = (CPU_BLOCK_BYTES, 64) if on_cpu() else (available_memory() // ACCELERATOR_BLOCKS, 8192)
    return min(most, 1 << max(0, (budget // bytes_per_replicate).bit_length() - 1))


def no_wider_than(count: int, size: int) -> int:
    """`size`, less on an accelerator if `count` replicates could not fill a block on each device."""
    return size if on_cpu() else min(size, 1 << (-(-count // jax.local_device_count()) - 1).bit_length())


def halved(size: int) -> int:
    """The block size to try after running out of memory."""
    if size == 1:
        raise InputError(f"One replicate does not fit in the memory of {description()}. Make the data smaller.")
    return size // 2


@dataclass(frozen=True)
class Blocked:
    """``kernel(key, item, shared)`` over `span` replicates from `start`: a block on each device, `lanes` at a time."""

    kernel: Kernel
    size: int
    lanes: int

    @property
    def span(self) -> int:
        return self.size * jax.local_device_count()

    def _block(self, raw_key: Array, start: Array, items: Any, shared: Any) -> Any:
        key = jax.random.wrap_key_data(raw_key, impl="threefry2x32")

        def one(inputs: tuple[Array, Any]) -> Any:
            return self.kernel(jax.random.fold_in(key, inputs[0]), inputs[1], shared)

        return map_in_batches(one, (start + jnp.arange(self.size), items), self.lanes)

    def __call__(self, raw_key: Array, start: Array, items: Any, shared: Any) -> Any:
        if self.span == self.size:
            return self._block(raw_key, start, items, shared)

        def own(raw_key: Array, start: Array, items: Any, shared: Any) -> Any:
            return self._block(raw_key, start + self.size * jax.lax.axis_index("blocks"), items, shared)

        # Each device runs its own loops to their own ends, so none waits for another's slowest replicate.
        mesh, whole, split = Mesh(jax.local_devices(), ("blocks",)), PartitionSpec(), PartitionSpec("blocks")
        sharded = jax.shard_map(own, mesh=mesh, in_specs=(whole, whole, split, whole), out_specs=split, check_vma=False)
        return sharded(raw_key, start, items, shared)

    def unsharded(self, raw_key: Array, start: Array, items: Any, shared: Any) -> Any:
        """The same blocks, one after another on one device."""
        inputs = (
            start + np.arange(0, self.span, self.size),
            jax.tree.map(lambda a: a.reshape(-1, self.size, *a.shape[1:]), items),
        )
        results = jax.lax.map(lambda own: self._block(raw_key, own[0], own[1], shared), inputs)
        return jax.tree.map(lambda a: a.reshape(self.span, *a.shape[2:]), results)


def _stacked(
    kernel: Kernel,
    size: int,
    items: Callable[[range], Any],
    shared: Any,
    count: int,
    raw_key: np.ndarray,
    bytes_each: int,
    advance: Callable[[int], None],
    hasty: bool,
) -> Any:
    """The results of `count` replicates, in blocks of `size` or, if memory runs out, of ever fewer."""
    shared, done, blocks = jax.device_put(shared), 0, []

    def extend(blocked: Blocked) -> Iterator[tuple[int, Any]]:
        def arguments(start: int) -> tuple[Any, ...]:
            return raw_key, np.int64(start), items(range(start, start + blocked.span)), shared

        starts, first, workers = range(done, count, blocked.span), arguments(done), worker_count()
        run = program(blocked, *first, hasty=hasty)
        if bytes_each * workers > 1 << 30:
            workers = int(np.clip(MEMORY_SHARE * available_memory() // run.bytes_needed, 1, workers))
        results = run_in_order(
            lambda at: jax.device_get(run(*(first if at == starts[0] else arguments(at)))), starts, workers
        )
        return zip((min(blocked.span, count - start) for start in starts), results, strict=True)

    while done < count:
        try:
            for finished, block in extend(Blocked(kernel, size, size)):
                blocks.append(block)
                done += finished
                advance(finished)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            size = halved(size)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)


def replicate(
    kernel: Kernel,
    shared: Any,
    count: int,
    raw_key: np.ndarray,
    bytes_per_replicate: int,
    items: np.ndarray | None = None,
    hasty: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> Any:
    """Stack the results of `count` replicates of `kernel`: on the same `shared` arrays, and one of `items` each."""

    def own(places: range) -> np.ndarray | None:
        return None if items is None else items.take(places, axis=0, mode="clip")

    size = no_wider_than(count, block_size(bytes_per_replicate))
    return _stacked(kernel, size, own, shared, count, raw_key, bytes_per_replicate, advance, hasty)


def over_items(
    kernel: Kernel,
    item: Callable[[int], Any],
    shared: Any,
    count: int,
    raw_key: np.ndarray,
    bytes_per_item: int,
    advance: Callable[[int], None] = lambda _: None,
    hasty: bool = False,
) -> Any:
    """`replicate` for a few large items, such as imputations, each of which is built only when its turn comes.

    `advance` is told how many more are done.
    """

    def own(places: range) -> Any:
        built = [item(i) for i in places if i < count]
        return jax.tree.map(lambda *parts: np.stack(parts), *built, *built[-1:] * (len(places) - len(built)))

    size = no_wider_than(count, block_size(bytes_per_item))
    size, shared = min(size, CPU_ITEMS) if on_cpu() else size, jax.tree.map(np.asarray, shared)
    return _stacked(kernel, size, own, shared, count, raw_key, bytes_per_item, advance, hasty)
