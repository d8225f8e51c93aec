import pytest
import torch

from qexport.quantize import parallel
from qexport.quantize.parallel import leaving_a_core, map_windows, one_ahead
from tests.helpers import cached_model


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("count", [0, 1, 2, 9])
def test_windows_keep_their_numbers_and_order(two_threads, count):
    windows = (torch.tensor(float(n)) for n in range(count))
    assert list(map_windows(lambda n, x: 10 * n + x, windows)) == [11 * n for n in range(count)]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("count", [0, 1, 5])
def test_reading_ahead_keeps_the_order_and_takes_one_item_early(count):
    taken = []
    items = (taken.append(n) or n for n in range(count))
    seen = [(result, len(taken)) for result in one_ahead(lambda n: 10 * n, items)]
    assert seen == [(10 * n, min(n + 2, count)) for n in range(count)]


def test_an_error_in_reading_ahead_waits_for_its_turn():
    results = one_ahead(lambda n: 1 / n, [2, 0])
    assert next(results) == 0.5
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (2, 1), (8, 2)])
def test_light_work_leaves_a_core_only_if_it_would_take_them_all(
    two_threads, monkeypatch, cores, threads
):
    monkeypatch.setattr(parallel, "cpu_limit", lambda: cores)
    with leaving_a_core():
        assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("observer", ["minmax", "mse"])
def test_side_by_side_windows_calibrate_alike_each_time(project, two_threads, observer):
    def calibrate(name):
        cache = project.folder / name
        setting = f"quantizer.activations.observer={observer}"
        project.run(setting, until="convert", cache_dir=cache)
        return cached_model(cache).block(1).encodings

    first, again = calibrate("first"), calibrate("again")
    torch.set_num_threads(1)
    in_turn = calibrate("in turn")
    assert first == again
    for name, encoding in in_turn.items():
        assert first[name].scale == pytest.approx(encoding.scale, rel=0.01)
