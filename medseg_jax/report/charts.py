"""Charts as SVG."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MAX_POINTS = 500
_COLOURS = ("#1f5fa8", "#c2571a")


def loss_curve(history: Sequence[Mapping[str, float]]) -> bytes:
    axes = _axes("Step", "Training loss")
    points = np.array([(line["step"], line["loss"]) for line in history])
    means = [part.mean(0) for part in np.array_split(points, min(len(points), _MAX_POINTS))]
    axes.plot(*np.transpose(means), color=_COLOURS[0], linewidth=1, marker="." if len(means) < 30 else "")
    axes.set_ylim(bottom=0)
    return _svg(axes)


def validation_curves(validation: Sequence[Mapping[str, float]]) -> bytes:
    axes = _axes("Epoch", "Validation Dice")
    epochs = [line["epoch"] for line in validation]
    for key, label, colour in zip(
        ("dice_pooled", "dice_mean"), ("Pooled", "Per image"), _COLOURS, strict=True
    ):
        axes.plot(epochs, [line[key] for line in validation], color=colour, label=label, marker=".")
    axes.set_ylim(0, 1)
    axes.legend(frameon=False, loc="lower right")
    return _svg(axes)


def histogram(label: str, scores: Sequence[float], highest: float) -> bytes:
    axes = _axes(label, "Images")
    axes.hist(scores, bins=20, range=(0, highest), color=_COLOURS[0], rwidth=0.9)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


def _axes(horizontal: str, vertical: str) -> Axes:
    axes = Figure(figsize=(5, 2.8), layout="constrained").add_subplot(xlabel=horizontal, ylabel=vertical)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _svg(axes: Axes) -> bytes:
    content = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()
