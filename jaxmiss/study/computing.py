"""Computing a study's chunks: on this machine's devices, or on a cluster."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import jax

from jaxmiss.batch.cluster import run_on_cluster
from jaxmiss.batch.devices import is_out_of_memory, worker_count
from jaxmiss.batch.runner import Program, run_in_order
from jaxmiss.errors import InputError
from jaxmiss.report.progress import progress_bar
from jaxmiss.study.data_models import Tables
from jaxmiss.study.folder import Chunk
from jaxmiss.study.plan import Plan
from jaxmiss.study.scenario import Block, joined

Chunks = Generator[tuple[Chunk, Block], None, None]


def compile_chunks(plan: Plan, chunks: list[Chunk], show: bool) -> int:
    """Compile on every core, and return how many blocks fit in memory at once."""
    scenarios = [plan.scenarios[index] for index in dict.fromkeys(chunk.scenario for chunk in chunks)]
    # The last methods tend to be the heaviest, and starting with them keeps the cores evenly busy.
    programs = list(dict.fromkeys(program for scenario in scenarios for program in reversed(scenario.programs)))
    with progress_bar("Compiling", len(programs), 0, show) as advance:
        for _ in run_in_order(Program.compile, programs, worker_count()):
            advance(1)
    return plan.workers(worker_count(), max(program.bytes_needed for program in programs))


def _gathered(plan: Plan, chunks: list[Chunk], workers: int, advance: Callable[[int], None]) -> Chunks:
    tasks = ((plan.scenarios[c.scenario], c, start) for c in chunks for start in plan.scenarios[c.scenario].starts(c))
    with closing(run_in_order(lambda task: task[0].within(*task[1:]), tasks, workers)) as blocks:
        for chunk in chunks:
            parts: list[Block] = []
            try:
                for block in islice(blocks, len(plan.scenarios[chunk.scenario].starts(chunk))):
                    parts.append(block)
                    advance(len(block[0].estimate))
            except jax.errors.JaxRuntimeError:
                advance(-sum(len(scores.estimate) for scores, _ in parts))
                raise
            yield chunk, joined(parts)


def locally(plan: Plan, chunks: list[Chunk], workers: int, advance: Callable[[int], None]) -> Chunks:
    """Threads compute blocks ahead while the caller writes. A scenario that runs out of memory halves its blocks."""
    done = 0
    while done < len(chunks):
        try:
            for result in _gathered(plan, chunks[done:], workers, advance):
                yield result
                done += 1
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            plan.scenarios[chunks[done].scenario].shrink()


def _prepare(config: dict[str, Any], tables: Tables, identity: dict[str, str]) -> Callable[[Chunk], Block]:
    """A worker's own plan of the study, as a function of a chunk."""
    own = threading.local()  # each thread's plan can shrink without disturbing another's; compiled code is shared

    def compute(chunk: Chunk) -> Block:
        if not hasattr(own, "plan"):
            plan = Plan(config, tables=dict(tables))
            if changed := [name for name, digest in plan.identity().items() if identity.get(name) != digest]:
                raise InputError(f"A worker differs from this machine in the {changed[-1]}. Install the same on both.")
            own.plan = plan
        return list(locally(own.plan, [chunk], 1, lambda _: None))[-1][1]

    return compute


def on_cluster(client: Any, plan: Plan, chunks: list[Chunk], advance: Callable[[int], None]) -> Chunks:
    prepare = partial(_prepare, dict(plan.study), plan.tables, plan.identity())
    with closing(run_on_cluster(client, prepare, chunks)) as results:
        for chunk, block in results:
            advance(chunk.stop - chunk.start)
            yield chunk, block
