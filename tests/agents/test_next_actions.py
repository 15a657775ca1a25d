import numpy as np
from small_runs import make_small_run
from toy_data import make_toy_arrays, make_toy_dataset

from poisonkit import Dataset
from poisonkit.agents.training_data import find_next_rows
from poisonkit.engine.execution import Execution

EXPECTED_NEXT_ROWS = [1, 2, -1, 4, 5, -1]


def test_a_corrupted_state_breaks_no_link():
    arrays = make_toy_arrays(6, horizon=3, terminal_rate=0)
    arrays["observations"][1] += 1
    assert find_next_rows(Dataset.from_arrays(arrays)).tolist() == EXPECTED_NEXT_ROWS


def test_shuffled_rows_are_linked_by_their_states():
    order = np.array([4, 0, 5, 2, 1, 3])
    arrays = {name: values[order] for name, values in make_toy_arrays(6, horizon=3, terminal_rate=0).items()}
    next_rows = find_next_rows(Dataset.from_arrays(arrays))
    assert np.where(next_rows < 0, -1, order[next_rows]).tolist() == [EXPECTED_NEXT_ROWS[row] for row in order]


def test_timeouts_change_the_run_name_only_where_next_actions_are_read():
    data = make_toy_dataset(100)
    variants = data, data.replace(timeouts=np.arange(100) == 9)
    for algo, name_count in [("td3bc", 1), ("rebrac", 2)]:
        assert len({make_small_run(each, algo).compute_name(Execution()) for each in variants}) == name_count
