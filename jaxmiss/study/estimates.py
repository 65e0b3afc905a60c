"""Per-replicate results as Parquet: one row per replicate, method and term, in that order."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxmiss.errors import InputError
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.report.files import atomic
from jaxmiss.study.folder import Chunk, Folder

if TYPE_CHECKING:
    from jaxmiss.study.estimators import Scores

NUMBERS = ("estimate", "std_error", "df", "conf_low", "conf_high")
FLAGS = ("covered", "rejected")
ACCURACIES = ("accuracy", "test_accuracy")
STATUSES = [status.label for status in Status]


def settings_table(scenarios: list[dict[str, Any]]) -> pd.DataFrame:
    """A row per scenario and a column per grid key. A key with lists or mixed values is shown as JSON text."""
    table = pd.DataFrame(index=range(len(scenarios)))
    for key in scenarios[0]:
        values = [scenario[key] for scenario in scenarios]
        simple = any(all(isinstance(value, kinds) for value in values) for kinds in (str, (int, float)))
        table[key] = values if simple else [json.dumps(value, ensure_ascii=False) for value in values]
    return table


def _repeated(values: Any, count: int) -> pa.DictionaryArray:
    codes, levels = pd.factorize(np.asarray(values, object))
    return pa.DictionaryArray.from_arrays(np.tile(codes.astype(np.int32), count), levels.tolist())


def write_chunk(
    folder: Folder,
    chunk: Chunk,
    settings: dict[str, Any],
    rows: dict[str, list[Any]],
    scores: "Scores",
    seconds: np.ndarray,
) -> None:
    """Store `scores` (replicates, rows), whose `rows` are described by their method, term and truth.

    Each method's `seconds` per replicate go in the file's metadata, since they alone differ from run to run.
    """
    count, width = scores.estimate.shape
    columns = {
        key: _repeated([value], count * width) if isinstance(value, str) else np.full(count * width, value)
        for key, value in settings.items()
    }
    columns["replicate"] = np.repeat(np.arange(chunk.start, chunk.stop, dtype=np.int32), width)
    columns |= {name: _repeated(rows[name], count) for name in ("method", "term")}
    columns["truth"] = np.tile(rows["truth"], count)
    columns |= {name: pa.array(getattr(scores, name).ravel(), from_pandas=True) for name in NUMBERS}
    columns |= {name: pa.array(flag == 1, mask=flag < 0) for name in FLAGS for flag in [getattr(scores, name).ravel()]}
    columns["status"] = pa.DictionaryArray.from_arrays(np.asarray(scores.status).ravel(), STATUSES)
    columns |= {
        name: pa.array(a.ravel(), from_pandas=True) for name in ACCURACIES if (a := getattr(scores, name)) is not None
    }
    table = pa.table(columns, metadata={"seconds": json.dumps(seconds.tolist())})
    with atomic(folder.chunk_path(chunk)) as file:
        few_values = [name for name in columns if name not in NUMBERS]
        pq.write_table(table, file, use_dictionary=few_values, write_statistics=[*settings, "replicate"])


def read_chunk(folder: Folder, chunk: Chunk, replicates: int, columns: list[str] | None = None) -> pa.Table:
    """The chunk's rows for replicates below `replicates`."""
    path = folder.chunk_path(chunk)
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(
                columns and [name for name in columns if name in file.schema_arrow.names], use_threads=False
            )
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it and run the study again to restore it.") from None
    width = table.num_rows // (chunk.stop - chunk.start)
    return table.slice(0, width * (min(chunk.stop, replicates) - chunk.start))


def read_seconds(folder: Folder, chunk: Chunk) -> list[float]:
    """Each method's seconds per replicate in the chunk."""
    return json.loads(pq.read_schema(folder.chunk_path(chunk)).metadata[b"seconds"])
