"""Reading tables: names, dialects, episode structure and errors."""

import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from poisonkit import PoisonkitError, load

CLEAN = "episode_id,obs_0,obs_1,action_0,reward,done\n"
CLEAN += "0,0.5,1,0.25,1,0\n0,1.5,2,-0.25,2,1\n1,2.5,3,0.75,3,0\n1,3.5,4,0.5,4,0\n"


def load_text(tmp_path, text, name="log.csv", **options):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return load(tmp_path / name, **options)


def assert_is_clean_table(dataset):
    assert dataset.observations.tolist() == [[0.5, 1], [1.5, 2], [2.5, 3], [3.5, 4]]
    assert dataset.actions[:, 0].tolist() == [0.25, -0.25, 0.75, 0.5]
    assert dataset.rewards.tolist() == [1, 2, 3, 4]
    assert dataset.terminals.tolist() == [False, True, False, False]
    assert dataset.has_next.tolist() == [True, False, True, False]
    assert dataset.next_observations[2].tolist() == [3.5, 4]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", ",\n").replace("done,", "done"),
        CLEAN.replace(",", ", ").rstrip(),
        "\ufeffRig 7;;;;;\r\n;;;;;\r\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n;;;;;\r\n\r\n"),
        "Exported by the logger, version 2\n\n" + re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
        "Episode ID,Obs 0 (m),Obs 1 [m/s],Action 0,Reward,Done\n" + CLEAN.partition("\n")[2],
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
        'episode,observation,action,reward,done\na,"[0.5, 1]",0.25,1,\na,[1.5 2.],-0.25,2,yes\n'
        'b,"[2.5,3]",0.75,3,\nb,[3.5 4],0.5,4,\n',
        "step,episode,obs_1,obs_0,action,reward,done\n0,0,1,0.5,0.25,1,0\n0,1,3,2.5,0.75,3,0\n1,0,2,1.5,-0.25,2,1\n1,1,4,3.5,0.5,4,0\n",
    ],
)
def test_every_dialect_and_layout_gives_the_same_arrays(tmp_path, text):
    assert_is_clean_table(load_text(tmp_path, text))


def test_a_data_frame_and_parquet_with_struct_and_list_columns(tmp_path):
    states = [{"x": 0.5 + step, "v": [step + 1]} for step in range(4)]
    table = pa.table(
        {
            "episode": [7, 7, 3, 3],
            "obs": states,
            "action": [[0.25], [-0.25], [0.75], [0.5]],
            "reward": [1, 2, 3, 4],
            "done": [False, True, False, False],
        }
    )
    pq.write_table(table, tmp_path / "log.parquet")
    assert_is_clean_table(load(tmp_path / "log.parquet"))
    assert_is_clean_table(load(table))
    assert load(table).schema.get_column_names("observations") == ("observations[obs.x]", "obs.v[0]")


def test_files_are_episodes_in_natural_order(tmp_path):
    for number in (10, 2):
        (tmp_path / f"run{number}.csv").write_text(f"Time (ms),obs,action\n0,{number},0.5\n20,{number}.5,0.5\n")
    dataset = load(tmp_path)
    assert dataset.observations[:, 0].tolist() == [2, 2.5, 10, 10.5]
    assert dataset.timestamps.tolist() == [0, 0.02, 0, 0.02]
    assert dataset.episodes.lengths.tolist() == [2, 2]
    assert not dataset.terminals.any()


@pytest.mark.parametrize(
    "text",
    [
        "episode,obs,action,done\n0,1,.5,0\n0,2,.5,0\n0,3,,1\n1,4,.5,0\n1,5,,0\n",
        "obs,action,done\n1,.5,0\n2,.5,1\n3,,\n4,.5,0\n5,,\n",
    ],
)
def test_a_last_row_without_an_action_is_the_final_observation(tmp_path, text):
    dataset = load_text(tmp_path, text)
    assert np.hstack([dataset.observations, dataset.next_observations]).tolist() == [[1, 2], [2, 3], [4, 5]]
    assert dataset.terminals.tolist() == [False, True, False]


def test_a_restarting_step_counter_ends_episodes(tmp_path):
    dataset = load_text(tmp_path, "step,obs,action\n" + "".join(f"{row % 3},{row},0.5\n" for row in range(6)))
    assert dataset.episodes.lengths.tolist() == [3, 3]


def test_an_empty_cell_is_nan_and_iso_times_are_seconds(tmp_path):
    dataset = load_text(tmp_path, "timestamp,obs,action\n1970-01-01 00:00:01,,0\n1970-01-01T00:01:00.5, ,1\n")
    assert np.isnan(dataset.observations).all()
    assert dataset.timestamps.tolist() == [1, 60.5]


def test_a_decimal_comma_after_the_sampled_lines_is_found(tmp_path):
    assert load_text(tmp_path, "obs;action\n" + "1;2\n" * 200 + "1,5;1.002,5\n").actions[-1, 0] == 1002.5


@pytest.mark.parametrize(("field", "expected"), [("actions", 3), ("continuous_actions", None)])
def test_the_map_decides_whether_integer_actions_are_discrete(tmp_path, field, expected):
    dataset = load_text(tmp_path, "obs,fan\n0.5,0\n0.5,1.0\n0.5,2\n", column_map={field: "fan"})
    assert dataset.schema.actions.category_count == expected


def test_a_discrete_task_sets_the_number_of_actions():
    arrays = {"obs": np.zeros((3, 2)), "actions": np.array([0.0, 1, 0]), "done": np.zeros(3)}
    assert load(arrays, env="MountainCar-v0").schema.actions.category_count == 3


def test_the_suggested_map_reads_the_file(tmp_path):
    with pytest.raises(PoisonkitError, match="Found: 'time', 'Angle \\(rad\\)', 'y1', 'Torque'") as error_info:
        load_text(tmp_path, "time,Angle (rad),y1,Torque\n0,1,2,0.5\n1,3,4,0.5\n")
    words = shlex.split(str(error_info.value).rpartition(": ")[2])
    dataset = load(tmp_path / "log.csv", column_map=dict(pair.split("=") for pair in words[1::2]))
    assert dataset.observations.tolist() == [[1, 2], [3, 4]]
    by_glob = load(tmp_path / "log.csv", column_map={"observations": "angle,Y*", "actions": ["torque"]})
    assert by_glob.content_hash == dataset.content_hash


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "log.csv is empty"),
        ('obs,action,note\n1,2,a\n1,2,"b\n1,2,c\n', "log.csv has an unclosed quote after line 2"),
        (CLEAN + "Total,8,10,1.25,10,1\n", "The last row of log.csv is labelled 'Total'"),
        ("obs,action\n", "log.csv has a header and no rows"),
        ("1,2\n3,4\n", "log.csv has no header row"),
        (CLEAN[:-8], "log.csv has 4 cells on line 5 and 6 in its header"),
        (CLEAN.replace("\n1,2.5", "\n\n1,ERR"), r"'obs_0' has 'ERR' in row 2 \(line 5\) of log.csv"),
        (CLEAN.replace("2,1\n", "2,2\n"), "'done' has 2 in row 1"),
        (CLEAN.replace("\n1,2.5", "\n,2.5"), "'episode_id' has an empty cell in row 2"),
        (CLEAN.replace("obs_1", "obs_0"), "two columns named 'obs_0'"),
        (CLEAN.replace("obs_1", "state_0"), "--map observations=obs_0 or --map observations=state_0"),
        ("obs;action\n1,234;2\n", "'1,234', whose comma may be a decimal mark or separate thousands"),
        ("obs (°C),action\n1,2\n".encode("cp1252"), "log.csv is not text in utf-8"),
        ('obs,action\n"[1,2]",1\n"[1,2]",1\n[1],1\n', "a list of 1 values at row 2"),
        (b"PAR1" + bytes(50), "log.csv is truncated"),
    ],
)
def test_an_invalid_table_gets_an_error_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(PoisonkitError, match=message):
        load_text(tmp_path, text)


def test_files_with_different_columns_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("obs,action\n1,2\n")
    (tmp_path / "b.csv").write_text("obs,action,extra\n1,2,3\n")
    with pytest.raises(PoisonkitError, match=r"Only one of a\.csv and b\.csv .* has the column 'extra'"):
        load(tmp_path)


def test_a_map_selects_the_keys_of_an_archive(tmp_path):
    np.savez(tmp_path / "log.npz", q=np.ones((3, 2)), qd=np.zeros(3), tau=np.ones(3), run=[4, 4, 5])
    dataset = load(tmp_path / "log.npz", column_map={"observations": "q*", "actions": "tau", "episode_ids": "run"})
    assert dataset.schema.get_column_names("observations") == ("q[0]", "q[1]", "qd[0]")
    assert dataset.episodes.lengths.tolist() == [2, 1]
