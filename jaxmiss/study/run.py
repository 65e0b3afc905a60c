"""``jm.run_study``: compute the replicates that a folder lacks, then summarise them."""

import tempfile
from collections import defaultdict
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from jaxmiss.batch.cluster import connected
from jaxmiss.errors import InputError, check_flag
from jaxmiss.report.files import atomic
from jaxmiss.report.progress import progress_bar, wanted
from jaxmiss.report.spreadsheet import as_csv
from jaxmiss.study import computing
from jaxmiss.study.config import Config
from jaxmiss.study.estimates import settings_table, write_chunk
from jaxmiss.study.folder import ESTIMATES, REPORT, SUMMARY, Chunk, Folder
from jaxmiss.study.plan import Plan
from jaxmiss.study.result import StudyResult

BLOCKS_PER_CHUNK = 32
ROWS_PER_CHUNK = 1 << 20
CLUSTER_CHUNKS = 1000
MAX_CHUNKS = 1_000_000


def _remaining(plan: Plan, folder: Folder, replicates: int, pieces: int) -> list[Chunk]:
    """The chunks that the folder lacks, small enough to make about `pieces` of a whole study if blocks allow."""
    done: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in folder.chunks():
        done[chunk.scenario].append(chunk)
    chunks: list[Chunk] = []
    for index, scenario in enumerate(plan.scenarios):
        most = max(1, ROWS_PER_CHUNK // sum(len(method.terms) for method in scenario.methods))
        share = min(most, replicates * len(plan.scenarios) // pieces) if pieces else most
        usual = scenario.span * min(BLOCKS_PER_CHUNK, max(1, share // scenario.span))
        size = min(plan.study.chunk_size or usual, max(most, scenario.span))
        chunks += islice(folder.remaining(index, done[index], replicates, size), MAX_CHUNKS + 1 - len(chunks))
    if len(chunks) > MAX_CHUNKS:
        raise InputError(f"The study would take more than {MAX_CHUNKS:,} files. Raise chunk_size, or lower replicates.")
    return chunks


def _write(plan: Plan, folder: Folder, results: computing.Chunks) -> None:
    settings = settings_table([scenario.settings for scenario in plan.scenarios]).to_dict("index")
    with closing(results):
        for chunk, block in results:
            write_chunk(folder, chunk, settings[chunk.scenario], plan.scenarios[chunk.scenario].rows, *block)


def run_study(
    config: Config,
    out: str | Path | None = None,
    *,
    replicates: int | None = None,
    progress: bool | None = None,
    report: bool = True,
    scheduler: Any = None,
) -> StudyResult:
    """Run the Monte Carlo study that `config`, a TOML file or a dict, describes.

    Results go to the folder `out`. If it holds this study already, the run resumes or extends it, and if it holds
    another, nothing is touched. Without `out`, they last only as long as the returned object. `replicates`
    overrides the config's. `progress` shows a bar; by default, in a terminal or notebook. ``report=False`` skips
    report.html. `scheduler`, a Dask client or a scheduler's address, has a cluster compute the replicates.
    """
    show, report = wanted(progress), check_flag("report", report)
    plan = Plan(config, replicates)
    record = plan.record()
    if scheduler is None:
        plan.workers(1, max(scenario.bytes_estimate for scenario in plan.scenarios))
    else:
        record["device"] = "a Dask cluster"
    temporary = tempfile.TemporaryDirectory(prefix="jaxmiss-") if out is None else None
    folder = Folder(temporary.name if temporary else out or ".")
    folder.check(record["identity"])
    with nullcontext() if scheduler is None else connected(scheduler) as client, folder.writing():
        finished = (folder.check(record["identity"]) or {}).get("finished_replicates", 0)
        # Asking for fewer replicates than a finished run has must not shrink its results.
        target = record["config"]["replicates"] = max(plan.study.replicates, finished)
        chunks = _remaining(plan, folder, target, 0 if client is None else CLUSTER_CHUNKS)
        workers = computing.compile_chunks(plan, chunks, show) if chunks and client is None else 1
        if chunks or target > finished:
            folder.write_record(record | {"finished_replicates": finished})
            (folder.path / ESTIMATES).mkdir(exist_ok=True)
            total = target * len(plan.scenarios)
            with progress_bar("Replicates", total, total - sum(c.stop - c.start for c in chunks), show) as advance:
                if client is None:
                    _write(plan, folder, computing.locally(plan, chunks, workers, advance))
                else:
                    _write(plan, folder, computing.on_cluster(client, plan, chunks, advance))
            (folder.path / REPORT).unlink(missing_ok=True)
        folder.write_record(record | {"finished_replicates": target})
        result = StudyResult(folder, plan, temporary)
        if temporary is None:
            with atomic(folder.path / SUMMARY) as file:
                file.write(as_csv(result.summary).encode())
        if temporary is None and report:
            with atomic(folder.path / REPORT) as file:
                file.write(result.to_html().encode())
    return result
