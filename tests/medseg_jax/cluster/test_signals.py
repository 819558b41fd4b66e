import signal

import pytest

from medseg_jax.training.signals import DeferredSignals


def test_sigterm_is_held_back_however_often_it_comes():
    stops = []
    usual = signal.signal(signal.SIGTERM, lambda *_: stops.append("at once"))
    try:
        with DeferredSignals() as signals:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            assert signals.poll() == signal.SIGTERM and not stops
        signal.raise_signal(signal.SIGTERM)
        assert stops
    finally:
        signal.signal(signal.SIGTERM, usual)


def test_a_second_ctrl_c_stops_at_once():
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs begin by ignoring it.
    try:
        with DeferredSignals() as signals:
            signal.raise_signal(signal.SIGINT)
            assert signals.poll() == signal.SIGINT
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, usual)
