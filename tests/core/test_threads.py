import sys
import threading

import pytest

from toughen.core import threads
from toughen.core.threads import get_thread_count, map_ahead, map_in_threads


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("item_count", [0, 2, 1000])
def test_results_are_in_input_order(monkeypatch, thread_count, item_count):
    monkeypatch.setattr(threads, "get_thread_count", lambda: thread_count)
    assert list(map_in_threads(str, range(item_count))) == [str(index) for index in range(item_count)]


def test_map_ahead_starts_the_next_item_while_the_consumer_works(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 2)
    events, thread_count = [threading.Event() for _ in range(4)], threading.active_count()
    results = map_ahead(threading.Event.set, events)
    next(results)
    assert events[1].wait(10)
    results.close()
    assert not events[2].is_set()
    assert threading.active_count() == thread_count


def test_pending_results_are_bounded(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 2)
    processed_items = []
    results = map_in_threads(processed_items.append, range(10_000))
    next(results)
    results.close()
    assert len(processed_items) <= 5 * threads.MAX_CHUNK_SIZE


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("0", 7), ("", 7), ("many", 7)])
def test_thread_count_without_torch(monkeypatch, value, expected):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr("os.process_cpu_count", lambda: 7)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_thread_count() == expected
