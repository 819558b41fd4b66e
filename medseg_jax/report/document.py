"""Sections as one HTML file that needs no other."""

from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
from etils import epath

from medseg_jax.data import overlays
from medseg_jax.report.section import Section
from medseg_jax.storage.files import write_atomically


def write_document(
    path: epath.Path, title: str, sections: Sequence[Section], settings: str, curves: Mapping[str, str]
) -> None:
    legend = {"Correct": overlays.CORRECT, "Missed": overlays.MISSED, "Extra": overlays.EXTRA}
    source = (resources.files("medseg_jax.report") / "template.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = template.render(title=title, sections=sections, curves=curves, legend=legend, settings=settings)
    write_atomically(path, page)
