import json
import tracemalloc

import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis.extra.numpy import arrays
from scipy import stats

from medseg_jax.data.case import Case
from medseg_jax.data.volumes import volumes_of
from medseg_jax.metrics.scores import Score, measure, summarise_fully

EMPTY = np.zeros((1, 30, 40), bool)


def square(top, left):
    mask = EMPTY.copy()
    mask[0, top : top + 5, left : left + 5] = True
    return mask


def test_each_empty_case_follows_its_rule():
    lesion = square(0, 0)
    pairs = [(EMPTY, EMPTY), (lesion, EMPTY), (EMPTY, lesion), (square(0, 20), lesion), (lesion, lesion)]
    scores = [measure(*pair, tolerance=2) for pair in pairs]
    assert [(s.dice, s.hd95, s.nsd) for s in scores] == [
        (1, None, None),
        (0, None, None),
        (0, 50, 0),
        (0, 20, 0),
        (1, 0, 1),
    ]
    metrics = summarise_fully(scores, range(5))
    counts = ("empty_masks", "empty_predictions", "false_alarms", "missed", "measured_px")
    assert [metrics[key] for key in counts] == [2, 2, 1, 2, 3]
    assert (metrics["hd95_mean_px"], metrics["hd95_median_px"]) == (70 / 3, 20)
    for some in (scores, scores[:1], scores[:2], scores[:3], scores[2:3]):
        json.dumps(summarise_fully(some, range(len(some))), allow_nan=False)


@given(arrays(bool, (2, 3, 6, 7)))
def test_giving_up_never_pays(masks):
    prediction, truth = masks
    truth[0, 0, 0] = True
    tried, blank = (measure(p, truth, (0.5, 1, 3), 1) for p in (prediction, np.zeros_like(truth)))
    assert tried.hd95 <= blank.hd95 and tried.nsd >= blank.nsd and tried.dice >= blank.dice


def test_millimetres_and_pixels_are_kept_apart():
    scores = [measure(square(0, 10), square(0, 0), spacing, 2) for spacing in (None, (9, 0.5))]
    metrics = summarise_fully(scores, "ab")
    assert (metrics["hd95_mean_px"], metrics["hd95_mean_mm"]) == (10, 5)


def test_intervals_match_scipy_and_widen_when_images_share_patients():
    rng = np.random.default_rng(0)
    scores = [Score(int(both), 100, 100) for both in rng.integers(0, 100, 60)]
    alone = summarise_fully(scores, range(60))["intervals"]["dice_mean"]
    expected = stats.bootstrap(([s.dice for s in scores],), np.mean, method="percentile", random_state=rng)
    assert alone == pytest.approx(list(expected.confidence_interval), abs=0.007)

    # Copies of a patient's image add no certainty, and their order does not matter.
    copies, patients = scores[::-1] * 4, list(range(60)) * 4
    assert summarise_fully(copies, patients)["intervals"]["dice_mean"] == pytest.approx(alone)
    assert np.ptp(summarise_fully(copies, range(240))["intervals"]["dice_mean"]) < 0.6 * np.ptp(alone)
    assert summarise_fully(scores, ["one patient"] * 60)["intervals"] == {}


@pytest.mark.slow
def test_intervals_over_70_000_images_take_little_memory():
    scores = [Score(i % 90, 100, 100, i % 7, 0.5, "px", 2) for i in range(70_000)]
    tracemalloc.start()
    summarise_fully(scores, range(len(scores)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


def test_a_volume_listed_twice_is_scored_twice():
    places = [("a", None), ("a", None), ("v", 0), ("v", 1), ("v", 0), ("v", 1), ("w", 2)]
    cases = [Case("", epath.Path(name), (), slice=index) for name, index in places]
    assert list(map(list, volumes_of(cases))) == [[0], [1], [2, 3], [4, 5], [6]]
