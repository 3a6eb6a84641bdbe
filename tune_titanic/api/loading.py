"""Loading an ensemble and writing its predictions, without importing Ray or torch."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from tune_titanic.api.destination import resolve_output_path
from tune_titanic.api.overwrite import check_overwrite
from tune_titanic.ensemble.bundle import read_bundle
from tune_titanic.ensemble.model import Ensemble
from tune_titanic.exceptions import UserError
from tune_titanic.io.output_formats import check_suffix_is_supported
from tune_titanic.io.request import FileOptions

if TYPE_CHECKING:
    from tune_titanic.export.torch_module import TorchEnsemble


def load(path: str | PathLike[str], trust_code: bool = False) -> Ensemble:
    """Load the ensemble of a bundle or of a run.

    ```python
    tune_titanic.load("titanic.bundle").predict("test.csv")
    ```

    Args:
        path: A bundle, or a run's directory.
        trust_code: Allow the user code that is stored in the model to execute.
    """
    from tune_titanic.api.run import Run

    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"There is no run or bundle at {path}.")
    return Run(path, trust_code).load() if path.is_dir() else read_bundle(path, trust_code)


def load_torch(path: str | PathLike[str], trust_code: bool = False) -> "TorchEnsemble":
    """Load the ensemble as an `nn.Module` of `FCDNN`s.

    Args:
        path: A torch export, a bundle, or a run's directory.
        trust_code: As in `load`.
    """
    from tune_titanic.export.torch_module import TorchEnsemble

    return TorchEnsemble(load(path, trust_code))


def write_predictions(
    model: str,
    source: str,
    out: str | PathLike[str],
    proba: bool,
    interval: float | None,
    options: FileOptions,
    overwrite: bool = False,
    trust_code: bool = False,
) -> int:
    """Write the predictions of `model` for the rows of `source` to `out`, and return the row count."""
    from tune_titanic.ensemble.outputs import build_prediction_columns, warn_about_escaped_cells
    from tune_titanic.io.writers import Columns, write_table

    path, ensemble = resolve_output_path(out), load(model, trust_code)
    check_overwrite(path, [model, source], ensemble.encoder.table_schema, writes_model=False, overwrite=overwrite)
    check_suffix_is_supported(path)
    if proba:
        ensemble.require_classes()
    if interval is not None:
        ensemble.require_interval(interval)
    chunk_row_counts = []

    def iter_chunks() -> Iterator[Columns]:
        for table, predictions in ensemble.predict_in_chunks(source, options):
            chunk_row_counts.append(table.row_count)
            yield build_prediction_columns(ensemble, table, predictions, proba, interval)

    chunks = iter_chunks()
    warn_about_escaped_cells(write_table(path, next(chunks), chunks), path)
    return sum(chunk_row_counts)
