"""Compiled programs, and a pool of threads that runs them on every core.

XLA's CPU backend gives small arrays one core, so the runner keeps one block of replicates in flight per core.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, TypeVar

import jax

from jaxmiss.batch.effort import compiler_options
from jaxmiss.batch.traces import remembered

Item = TypeVar("Item")
Result = TypeVar("Result")

# A batched LAPACK call waits for helpers from the thread pool it runs on. One such call per core leaves no
# thread to help, and all wait for ever, so programs that call LAPACK take turns, and use one CPU device.
_LAPACK_TURN = threading.Lock()


class Program:
    """A function compiled for fixed shapes, safe to call from several threads."""

    def __init__(self, function: Callable[..., Any], shapes: tuple[Any, ...], hasty: bool) -> None:
        self._function, self._shapes, self._hasty = function, shapes, hasty
        self._lock = threading.Lock()
        self._compiled: Any = None
        self._turn: AbstractContextManager[Any] = nullcontext()

    def compile(self) -> "Program":
        with self._lock:
            if self._compiled is None:
                lowered = jax.jit(remembered(self._function)).lower(*self._shapes)
                if "@lapack_" in lowered.as_text():
                    self._turn = _LAPACK_TURN
                    if jax.local_device_count() > 1 and hasattr(self._function, "unsharded"):
                        lowered = jax.jit(self._function.unsharded).lower(*self._shapes)
                self._compiled = lowered.compile(compiler_options(self._hasty))
        return self

    @property
    def bytes_needed(self) -> int:
        """The memory that one call takes."""
        usage = self.compile()._compiled.memory_analysis()
        return usage.temp_size_in_bytes + usage.argument_size_in_bytes + usage.output_size_in_bytes

    def __call__(self, *arguments: Any) -> Any:
        self.compile()
        if self._turn is _LAPACK_TURN and jax.local_device_count() > 1:
            arguments = jax.device_get(arguments)
        with self._turn:
            return jax.block_until_ready(self._compiled(*arguments))


@lru_cache(maxsize=256)
def _program(function: Callable[..., Any], tree: Any, leaves: tuple[Any, ...], hasty: bool) -> Program:
    return Program(function, jax.tree.unflatten(tree, leaves), hasty)


def program(function: Callable[..., Any], *arguments: Any, hasty: bool = False) -> Program:
    """The `Program` for arrays shaped like `arguments`. Functions that compare equal share one."""
    leaves, tree = jax.tree.flatten(arguments)
    return _program(function, tree, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves), hasty)


def run_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Yield ``function(item)`` in order, computing a few items ahead. Closing it drops the work not begun."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="jaxmiss")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
