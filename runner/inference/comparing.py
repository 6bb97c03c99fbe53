"""Compares runs, and writes the files that are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from runner.config.class_map import ClassMap, class_map
from runner.errors import UserError
from runner.reports.comparison import Comparison, compare_runs
from runner.reports.document import as_csv
from runner.reports.latex import as_latex
from runner.reports.question import Question
from runner.reports.runs import load_runs
from runner.reports.shared_set import told_apart
from runner.storage.authorship import real_place
from runner.storage.outputs import Outputs, require_writable

_SUFFIXES = {"html": (".html", ".htm"), "csv": (".csv",), "latex": (".tex",)}
_OTHER_FORMATS = {".pdf", ".svg", ".png", ".jpg", ".json", ".xlsx", ".docx"}.union(*_SUFFIXES.values())


@dataclass(frozen=True)
class Exports:
    """The files to write. Bad names are refused before any work is done."""

    html: Path | None = None
    csv: Path | None = None
    latex: Path | None = None
    figures: Path | None = None
    overwrite: bool = False

    @property
    def files(self) -> dict[str, Path]:
        return {flag: getattr(self, flag) for flag in _SUFFIXES if getattr(self, flag)}

    def __post_init__(self) -> None:
        for flag, file in self.files.items():
            if file.is_dir() or file.suffix.lower() in _OTHER_FORMATS.difference(_SUFFIXES[flag]):
                raise UserError(
                    f"--{flag} writes a {_SUFFIXES[flag][0]} file, not {file.name}. --figures DIR gives PDF and SVG."
                )
            require_writable(file, f"--{flag}")
        if self.figures:
            if self.figures.is_file():
                raise UserError(f"--figures must name a folder, but {self.figures} is a file.")
            require_writable(self.figures / "figure", "--figures")
        places = [real_place(path) for path in (*self.files.values(), self.figures) if path]
        if len(set(places)) < len(places):
            raise UserError("Two outputs have the same name. Give each its own.")


def compare_and_export(
    folders: Sequence[Path],
    question: Question,
    exports: Exports,
    on: str | None = None,
    trust: bool = False,
    classes: ClassMap | str | None = None,
) -> tuple[Comparison, list[Path]]:
    """Returns the comparison and the figures that were written. With `on`, the runs are first scored on that data."""
    if classes and on is None:
        raise UserError("--classes needs --on DATA, since only new scores can be of other classes.")
    try:
        renames = class_map(classes)
    except ValueError as error:
        raise UserError(f"--classes {error}.") from error
    runs = load_runs(folders)
    homes = {*folders, *(run.path for run in runs), *(run.path.parent for run in runs)}
    outputs = Outputs("compare", exports.overwrite, partial(_read_by, sorted(homes), ()))
    outputs.check(exports.files.values())
    if on is not None:
        from runner.inference.rescoring import Rescorer, data_named  # It imports torch.

        # The best checkpoint is the model that `predict` and `export` use.
        which = question.at if question.at and question.split == "val" else "best"
        rescored, data_files = Rescorer(data_named(on), question.split, which, trust, renames).rescore(runs)
        runs, question = told_apart(rescored, folders), replace(question, at=which)
        outputs = Outputs("compare", exports.overwrite, partial(_read_by, sorted(homes), data_files))
    comparison = compare_runs(runs, question)

    contents: dict[Path, bytes] = {}
    if exports.figures:
        from runner.reports.claim_charts import figure_files  # matplotlib takes a while to import.

        contents |= {exports.figures / name: content for name, content in figure_files(comparison).items()}
    figures = list(contents)
    if exports.html:
        from runner.reports.report import report_page

        contents[exports.html] = report_page(comparison, folders[0].name)
    if exports.csv:
        contents[exports.csv] = as_csv(comparison)
    if exports.latex:
        contents[exports.latex] = as_latex(comparison).encode()
    outputs.write(contents)
    return comparison, figures


def _read_by(runs: Sequence[Path], given: Sequence[str | Path], files: Sequence[Path]) -> list[Path]:
    from runner.setup.sources import read_among  # It imports torch, which only an existing file makes necessary.

    return read_among(files, runs=runs, given=given)
