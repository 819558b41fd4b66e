"""Sections as one HTML file that needs no other."""

from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
import yaml

from medseg_jax.data import overlays
from medseg_jax.metrics.results import without_paths_in
from medseg_jax.report.section import Section


def render(title: str, sections: Sequence[Section], settings: str, curves: Mapping[str, str]) -> str:
    legend = {"Correct": overlays.CORRECT, "Missed": overlays.MISSED, "Extra": overlays.EXTRA}
    source = (resources.files("medseg_jax.report") / "template.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(title=title, sections=sections, curves=curves, legend=legend, settings=settings)


def score_page(section: Section) -> str:
    """For masks of any tool, with the options that they were scored under."""
    job = without_paths_in(section.metrics["job"])
    return render("Scores", [section], yaml.safe_dump(job, sort_keys=False, allow_unicode=True), {})
