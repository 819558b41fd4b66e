"""A study's results as Markdown and CSV, with the paper's figures in columns of their own."""

import dataclasses
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.storage.files import as_csv
from medseg_jax.storage.seals import renew_summary
from medseg_jax.studies.definition import Figures, Study
from medseg_jax.studies.plan import Line

METRICS = ("dice_pooled", "iou_pooled", "dice_mean", "iou_mean")
# The `METRICS` of one cell, from 0 to 1, and its `remarks`.
Result = Mapping[str, Any]
_COST_HEADINGS = {"parameters": "Trained parameters (M)", "gflops": "Multiply-adds (G)"}
_PAPER_HEADINGS = {"parameters": "Paper's parameters (M)", "gflops": "Paper's FLOPs (G)"}
_DEFINITIONS = {"pooled": "pooled over all test pixels", "mean": "averaged over test images"}


@dataclasses.dataclass(frozen=True)
class Table:
    """`results` has the finished cells, by their path."""

    name: str
    study: Study
    lines: Sequence[Line]
    results: Mapping[str, Result]

    def write(self, folder: epath.Path) -> None:
        renew_summary(folder / f"{self.name}.md", self.markdown().encode())
        summary = [self._summary(line) for line in self.lines]
        rows = (list(each.values()) for each in summary)
        renew_summary(folder / f"{self.name}.csv", as_csv(list(summary[0]), rows))
        seeds = [
            (line.dataset, line.row.name, cell.training.recipe.seed, *_percents(result), cell.path)
            for line in self.lines
            for cell in line.cells
            if (result := self.results.get(cell.path))
        ]
        header = ("dataset", "row", "seed", *METRICS, "folder")
        renew_summary(folder / f"{self.name}-seeds.csv", as_csv(header, seeds))

    def markdown(self) -> str:
        study, rows = self.study, [self._shown(line) for line in self.lines]
        departures = _bullets(text for line in self.lines for text in line.departures)
        verdict = [
            "**This is not a reproduction: it departs from the paper as listed below.**"
            if departures
            else "The settings and the numbers of images are the paper's."
        ]
        if not study.source and not any(row.paper for row in study.rows):  # A study of the user's own.
            rows = [{key: cell for key, cell in row.items() if not key.startswith("Paper's")} for row in rows]
            departures, verdict = "", []
        grid = [list(rows[0]), ["---"] * 2 + ["---:"] * (len(rows[0]) - 2), *(row.values() for row in rows)]
        parts = [
            f"# {_escape(study.title)}",
            *verdict,
            "\n".join(f"| {' | '.join(cells)} |" for cells in grid),
            f"Dice and IoU are percentages, {_DEFINITIONS[study.metric]} at each image's own size: the mean "
            f"± the sample standard deviation over seeds ({', '.join(map(str, study.seeds))}).",
        ]
        if departures:
            parts += ["## Departures from the paper", departures]
        if notes := _bullets(self._notes()):
            parts += ["## Notes", notes]
        return "\n\n".join(parts) + "\n"

    def _finished(self, line: Line) -> list[Result]:
        return [self.results[cell.path] for cell in line.cells if cell.path in self.results]

    def _remarks(self, line: Line) -> list[str]:
        remarks = [remark for result in self._finished(line) for remark in result["remarks"]]
        return [line.absence] if line.absence else list(dict.fromkeys(remarks))

    def _summary(self, line: Line) -> dict[str, Any]:
        """None stands for a blank."""
        row, results, is_papers = line.row, self._finished(line), line.dataset in line.row.paper
        summary: dict[str, Any] = {
            "dataset": line.dataset,
            "row": row.name,
            "seeds_done": len(results),
            "seeds": len(line.cells),
            "test_images": len(line.cells[0].dataset.part("test")) if line.cells else None,
        }
        for metric in METRICS:
            values = [100 * result[metric] for result in results]
            summary[metric] = statistics.fmean(values) if values else None
            summary[f"{metric}_sd"] = statistics.stdev(values) if len(values) > 1 else None
        summary |= {cost: line.costs.get(cost) for cost in self.study.costs}
        figures = row.paper.get(line.dataset, Figures())
        summary |= {"paper_dice": figures.dice, "paper_iou": figures.iou}
        summary |= {f"paper_{cost}": getattr(row, cost) if is_papers else None for cost in self.study.costs}
        return summary | {
            "paper_source": (row.source or self.study.source) if is_papers else None,
            "departures": " ".join(line.departures),
            "remarks": " ".join(self._remarks(line)),
        }

    def _shown(self, line: Line) -> dict[str, str]:
        summary = self._summary(line)
        shown = {"Data set": _escape(line.dataset), "Row": _escape(line.row.name)}
        for cost in self.study.costs:
            shown[_COST_HEADINGS[cost]] = _number(summary[cost], 2)
            shown[_PAPER_HEADINGS[cost]] = _number(summary[f"paper_{cost}"], 1)
        for score, heading in (("dice", "Dice"), ("iou", "IoU")):
            key = f"{score}_{self.study.metric}"
            shown[heading] = " ± ".join(filter(None, (_number(summary[k], 2) for k in (key, f"{key}_sd"))))
            shown[f"Paper's {heading}"] = _number(summary[f"paper_{score}"], 2)
        seeds = f"{summary['seeds_done']} of {summary['seeds']}" if line.cells else "not run"
        return shown | {"Test images": _number(summary["test_images"], 0), "Seeds": seeds}

    def _notes(self) -> list[str]:
        cited = [line.row for line in self.lines if line.dataset in line.row.paper]
        notes = [f"The paper's figures are from {self.study.source}."] if cited and self.study.source else []
        notes += [
            f"For {row.name}, the paper's figures are from {row.source}." for row in cited if row.source
        ]
        if "gflops" in self.study.costs:
            notes.append("Multiply-adds are for one image, and include the frozen layers.")
        notes += self.study.notes
        return notes + [f"{line.dataset}: {text}" for line in self.lines for text in self._remarks(line)]


def _percents(result: Result) -> list[float]:
    return [100 * result[metric] for metric in METRICS]


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _bullets(texts: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(text)}" for text in dict.fromkeys(texts))


def _escape(text: str) -> str:
    """On one line, and with no markup. An underscore within a word is none."""
    markup = r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)"
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))
