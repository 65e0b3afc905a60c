"""Running a function over many items on a Dask cluster, whose workers share no disk with the caller."""

import hashlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from jaxmiss.errors import InputError
from jaxmiss.extras import optional

CONNECT_SECONDS = 15
_prepared: dict[bytes, Callable[[Any], Any]] = {}
_preparing = threading.Lock()


@contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """The caller's own client, left open; or a new one for an address or a cluster object."""
    distributed = optional("distributed", "cluster", "A cluster")
    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    try:
        client = distributed.Client(scheduler or "none given", timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {scheduler!r}, such as tcp://HOST:8786: {error}") from None
    with client:
        yield client


def _on_worker(recipe: bytes, item: Any) -> Any:
    """Each worker process prepares once, and keeps that and its compiled code until other work arrives."""
    import cloudpickle

    name = hashlib.sha256(recipe).digest()
    with _preparing:
        if name not in _prepared:
            _prepared.clear()
            _prepared[name] = cloudpickle.loads(recipe)()
        function = _prepared[name]
    return function(item)


def run_on_cluster(
    client: Any, prepare: Callable[[], Callable[[Any], Any]], items: Iterable[Any]
) -> Generator[tuple[Any, Any], None, None]:
    """Yield each item with ``prepare()(item)`` as it finishes, exactly once. A lost worker's items are redone."""
    import cloudpickle
    import distributed

    # A task's result can be made again if its worker dies, and scattered data cannot.
    recipe, items = client.submit(bytes, cloudpickle.dumps(prepare), pure=False), iter(items)
    pending: dict[Any, Any] = {}
    finished = distributed.as_completed(loop=client.loop)
    try:
        while True:
            # Workers can join at any time, and a few items for each thread bound what waits in their memory.
            for item in islice(items, max(0, 3 * sum(client.nthreads().values()) + 8 - len(pending))):
                future = client.submit(_on_worker, recipe, item, pure=False)
                pending[future] = item
                finished.add(future)
            if not pending:
                return
            for future in finished.next_batch():
                yield pending.pop(future), future.result()
    except distributed.KilledWorker:
        raise InputError("Workers keep dying on this study. Give them more memory; the same command resumes.") from None
    except (distributed.CancelledError, OSError) as error:
        raise InputError(
            f"The scheduler was lost ({error}). Finished chunks are saved; the same command resumes."
        ) from None
    finally:
        for future in [recipe, *pending]:
            future.release()
