"""``jm.run_study``: compute the replicates that a folder lacks, then summarise them."""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import jax
import numpy as np

from jaxmiss.batch.runner import Program, run_in_order, worker_count
from jaxmiss.errors import InputError
from jaxmiss.report import study_page
from jaxmiss.report.spreadsheet import as_csv
from jaxmiss.study.config import Config
from jaxmiss.study.estimates import settings_table, write_chunk
from jaxmiss.study.estimators import Scores
from jaxmiss.study.folder import ESTIMATES, REPORT, SUMMARY, Chunk, Folder, atomic
from jaxmiss.study.plan import Plan
from jaxmiss.study.result import StudyResult

BLOCKS_PER_CHUNK = 32
ROWS_PER_CHUNK = 1 << 20
MAX_CHUNKS = 1_000_000


@contextmanager
def _progress_bar(label: str, total: int, done: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    if not show:
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = [
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    ]
    with progress.Progress(f"{label:10}", *columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda count: bar.advance(task, count)


def _remaining(plan: Plan, folder: Folder, replicates: int) -> list[Chunk]:
    done: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in folder.chunks():
        done[chunk.scenario].append(chunk)
    chunks: list[Chunk] = []
    for index, scenario in enumerate(plan.scenarios):
        most = max(1, ROWS_PER_CHUNK // sum(len(method.terms) for method in scenario.methods))
        usual = scenario.size * min(BLOCKS_PER_CHUNK, max(1, most // scenario.size))
        size = min(plan.study.chunk_size or usual, max(most, scenario.size))
        chunks += islice(folder.remaining(index, done[index], replicates, size), MAX_CHUNKS + 1 - len(chunks))
    if len(chunks) > MAX_CHUNKS:
        raise InputError(f"The study would take more than {MAX_CHUNKS:,} files. Raise chunk_size, or lower replicates.")
    return chunks


def _compile(plan: Plan, chunks: list[Chunk], show: bool) -> int:
    """Compile on every core, and return how many blocks fit in memory at once."""
    scenarios = [plan.scenarios[index] for index in dict.fromkeys(chunk.scenario for chunk in chunks)]
    # The last methods tend to be the heaviest, and starting with them keeps the cores evenly busy.
    programs = list(dict.fromkeys(program for scenario in scenarios for program in reversed(scenario.programs)))
    with _progress_bar("Compiling", len(programs), 0, show) as advance:
        for _ in run_in_order(Program.compile, programs, worker_count()):
            advance(1)
    return plan.workers(worker_count(), max(program.bytes_needed for program in programs))


def _compute(plan: Plan, folder: Folder, chunks: list[Chunk], workers: int, advance: Callable[[int], None]) -> None:
    """Workers compute blocks, while this thread gathers them into chunks and writes those."""
    settings = settings_table([scenario.settings for scenario in plan.scenarios]).to_dict("index")

    def starts(chunk: Chunk) -> range:
        size = plan.scenarios[chunk.scenario].size
        return range(chunk.start // size * size, chunk.stop, size)

    def compute(task: tuple[Chunk, int]) -> tuple[Scores, np.ndarray]:
        chunk, start = task
        scores, seconds = plan.scenarios[chunk.scenario].run(start)
        return jax.tree.map(lambda field: field[max(0, chunk.start - start) : chunk.stop - start], scores), seconds

    tasks = ((chunk, start) for chunk in chunks for start in starts(chunk))
    with closing(run_in_order(compute, tasks, workers)) as blocks:
        for chunk in chunks:
            parts, times = [], []
            for block, seconds in islice(blocks, len(starts(chunk))):
                parts.append(block)
                times.append(seconds)
                advance(len(block.estimate))
            scores = jax.tree.map(lambda *fields: np.concatenate(fields), *parts)
            rows = plan.scenarios[chunk.scenario].rows
            write_chunk(folder, chunk, settings[chunk.scenario], rows, scores, np.mean(times, axis=0))


def run_study(
    config: Config,
    out: str | Path | None = None,
    *,
    replicates: int | None = None,
    progress: bool | None = None,
    report: bool = True,
) -> StudyResult:
    """Run the Monte Carlo study that `config`, a TOML file or a dict, describes.

    Results go to the folder `out`. If it holds this study already, the run resumes or extends it, and if it holds
    another, nothing is touched. Without `out`, they last only as long as the returned object. `replicates`
    overrides the config's. `progress` shows a bar; by default, in a terminal or notebook. ``report=False`` skips
    report.html.
    """
    plan = Plan(config, replicates)
    plan.workers(1, max(scenario.bytes_estimate for scenario in plan.scenarios))
    record = plan.record()
    temporary = tempfile.TemporaryDirectory(prefix="jaxmiss-") if out is None else None
    folder = Folder(temporary.name if temporary else out or ".")
    show = (sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else progress
    folder.check(record["identity"])
    with folder.writing():
        finished = (folder.check(record["identity"]) or {}).get("finished_replicates", 0)
        # Asking for fewer replicates than a finished run has must not shrink its results.
        target = record["config"]["replicates"] = max(plan.study.replicates, finished)
        chunks = _remaining(plan, folder, target)
        workers = _compile(plan, chunks, show) if chunks else 1
        if chunks or target > finished:
            folder.write_record(record | {"finished_replicates": finished})
            (folder.path / ESTIMATES).mkdir(exist_ok=True)
            total = target * len(plan.scenarios)
            with _progress_bar("Replicates", total, total - sum(c.stop - c.start for c in chunks), show) as advance:
                _compute(plan, folder, chunks, workers, advance)
            (folder.path / REPORT).unlink(missing_ok=True)
        folder.write_record(record | {"finished_replicates": target})
        result = StudyResult(folder, plan, temporary)
        if temporary is None:
            with atomic(folder.path / SUMMARY) as file:
                file.write(as_csv(result.summary).encode())
        if temporary is None and report:
            page = study_page.render(result.view)
            with atomic(folder.path / REPORT) as file:
                file.write(page.encode())
    return result
