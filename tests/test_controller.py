"""When a controller reconciles, on a clock that the test moves."""

import contextlib
from types import SimpleNamespace

import pytest

from webhook.cluster import watch
from webhook.cluster.watch import Controller


@pytest.fixture
def runs(monkeypatch):
    """The seconds at which it ran, when it is asked once a second."""

    def run(seconds, reconcile, changes_at=(), wanted=lambda second: None):
        watched, clock, times = SimpleNamespace(changes=0), SimpleNamespace(), []
        monkeypatch.setattr(watch, "time", clock)
        controller = Controller([watched])
        for second in range(seconds):
            clock.monotonic = lambda second=second: second
            watched.changes += second in changes_at
            with contextlib.suppress(ZeroDivisionError):
                controller.run_if_due(lambda second=second: times.append(second) or reconcile(second), wanted(second))
        return times

    return run


def test_it_runs_after_a_change_and_otherwise_once_an_hour(runs):
    assert runs(4000, lambda _: 1e9, changes_at=[10], wanted=lambda second: second >= 20) == [0, 10, 20, 3620]


def test_it_comes_back_when_asked_to(runs):
    assert runs(100, lambda _: 40) == [0, 40, 80]


def test_failures_back_off_until_one_try_succeeds(runs):
    assert runs(100, lambda _: 1 / 0) == [0, 1, 3, 7, 15, 31, 61, 91]
    assert runs(13, lambda second: 2 if second == 7 else 1 / 0) == [0, 1, 3, 7, 9, 10, 12]


def test_a_change_does_not_wait_for_the_back_off(runs):
    assert runs(60, lambda _: 1 / 0, changes_at=[40])[-2:] == [31, 40]
