import subprocess
import sys
import time

import pytest

from jaxmiss.batch.runner import run_in_order

LAPACK_FROM_THREADS = """
import jax.numpy as jnp, numpy as np
import jaxmiss
from jaxmiss.batch.runner import program, run_in_order
a = np.broadcast_to(np.eye(20) * 4, (2000, 20, 20))
factor = program(lambda a: jnp.linalg.cholesky(a).sum(), a)
plain = program(lambda a: (a @ a).sum(), a)
print(sum(run_in_order(lambda i: float((factor if i % 3 else plain)(a)), range(60), 4)))
"""


def test_batched_lapack_from_several_threads_does_not_hang():
    output = subprocess.run([sys.executable, "-c", LAPACK_FROM_THREADS], capture_output=True, text=True, timeout=120)
    assert float(output.stdout) == 2000 * 20 * (40 * 2 + 20 * 16)


def test_results_come_in_order_and_an_error_stops_the_rest():
    begun = []

    def work(item):
        begun.append(item)
        time.sleep(0.002 * (item % 3))
        if item == 20:
            raise ZeroDivisionError
        return item

    results = run_in_order(work, range(10_000), 3)
    assert [next(results) for _ in range(20)] == list(range(20))
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(begun) < 50
