import numpy as np
import pytest

from offrl.data.splits import some_rows
from offrl.ope.networks import slopes


@pytest.mark.parametrize("count", [0, 1, 10])
def test_few_rows_are_all_taken(count):
    assert some_rows(count, 10).tolist() == list(range(count))


@pytest.mark.parametrize("count", [20_001, 100_000, 199_999])
def test_some_rows_have_every_step_of_equal_episodes(count):
    rows = some_rows(count, 20_000)
    assert 10_000 <= len(rows) <= 20_000 and (np.diff(rows) > 0).all() and rows[-1] < count
    assert np.allclose(np.bincount(rows % 10) / len(rows), 0.1, atol=0.01)


def test_a_fit_to_a_long_log_sees_its_episodes_last_steps():
    last = np.float32(np.arange(150_000) % 10 == 9)[:, None]
    assert slopes(last, 3 * last).item() == pytest.approx(3, abs=1e-3)
