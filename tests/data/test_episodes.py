import numpy as np
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.data.episodes import NO_ROW, EpisodeIndex, find_breaks


def test_episode_index_matches_hand_worked_bounds():
    episodes = EpisodeIndex.from_end_mask(np.array([0, 1, 1, 0, 0, 0], bool))
    assert episodes.list_slices() == [slice(0, 2), slice(2, 3), slice(3, 6)]
    assert (len(episodes), episodes.lengths.tolist(), episodes.last_rows.tolist()) == (3, [2, 1, 3], [1, 2, 5])
    assert episodes.row_episodes.tolist() == [0, 0, 1, 2, 2, 2]
    assert episodes.row_steps.tolist() == [0, 1, 0, 0, 1, 2]
    assert np.array_equal(episodes.locate_rows(np.array([5, 2, 1])), [[2, 1, 0], [2, 0, 1]])
    assert episodes.sum_by_episode(np.arange(6)).tolist() == [1, 2, 12]


def test_one_row_is_one_episode():
    assert EpisodeIndex.from_end_mask(np.array([False])).list_slices() == [slice(0, 1)]


def test_breaks_are_found_at_the_narrower_dtype():
    observations = np.array([[0.1], [0.2], [0.3], [0.9]])
    next_observations = np.float32([[0.2], [0.3], [0.4], [1.0]])
    assert find_breaks(observations, next_observations).tolist() == [False, False, True, False]


def test_links_of_shuffled_rows_are_those_of_the_ordered_rows():
    arrays = make_toy_arrays(300, horizon=30)
    ordered = poisonkit.load(arrays)
    expected = np.where(ordered.episode_ends, NO_ROW, np.arange(1, 301))
    assert ordered.compute_row_links().in_order
    assert np.array_equal(ordered.compute_row_links().following, expected)

    order = np.random.default_rng(0).permutation(300)
    links = poisonkit.load({key: values[order] for key, values in arrays.items()}).compute_row_links()
    assert not links.in_order
    assert np.array_equal(np.where(links.following == NO_ROW, NO_ROW, order[links.following]), expected[order])
