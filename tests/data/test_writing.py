"""Datasets in other people's formats, with their own libraries as the judges."""

import json
from dataclasses import replace
from functools import cache, partial

import gymnasium
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import TaxiEnv
from gymnasium.vector.utils import batch_space, iterate

from fitted import barely_fitted
from marl_wm_envs import ConfigError, Dataset, FileFormatError, SpaceError, record
from odd_toys import Clock
from panels import ACTIONS, Counter, MaskedPanel, OnePanel, Panel
from toys import Corridor, Ledge, Mixed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore:.*The reward returned by")

ROWS = pd.DataFrame(
    {
        "step": [0, 0, 1, 1, 2, 2, 3, 3],
        "who": ["north", "south/1"] * 4,
        "level": [0.5, 0.25, None, 1.0, 0.75, 0.5, 0.5, 0.25],
        "sky": ["sun", "sun", "rain", "rain", None, None, "sun", "sun"],
        "pump": ["on", "off", "off", "off", "on", "on", "off", "on"],
        "speed": [1, 2, 2, 1, 1, 1, 2, 2],
        "paid": [1.0, 2, 3, 4, None, 6, 7, 8],
    }
)


def from_rows(rows=ROWS):
    return Dataset.from_table(rows, agent="who", time="step", action=["pump", "speed"], reward="paid", horizon=4)


def played(make_env):
    return record(make_env(), episodes=12)


LOGS = {
    "masks and a state": partial(played, Corridor),
    "mixed": partial(played, Mixed),
    "deaths": partial(played, Ledge),
    "timestamps": partial(played, Clock),
    "one agent": partial(played, partial(gymnasium.make, "CartPole-v1")),
    "one agent of tuples": partial(played, partial(OnePanel, ACTIONS["tuple"])),
    "masked parts": partial(played, partial(MaskedPanel, ACTIONS["multi-discrete"])),
    "scores": partial(played, partial(Panel, ACTIONS["dict"])),
    "imagined": lambda: barely_fitted("corridor").rollout(None, None, None, 12).to_dataset(),
    "table": from_rows,
}
every_kind = pytest.mark.parametrize("name", LOGS)


@cache
def logs(name):
    return replace(LOGS[name](), metadata={"note": "é"})


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


@every_kind
def test_minari_reads_what_we_write_and_nothing_is_lost(name, store):
    (data := logs(name)).to_minari("plant/logs-v0")
    theirs = minari.load_dataset("plant/logs-v0")
    assert (
        list(minari.list_local_datasets()) == ["plant/logs-v0"] and "plant" in minari.namespace.list_local_namespaces()
    )
    assert (theirs.total_episodes, theirs.total_steps) == (data.n_episodes, data.n_transitions)
    for episode, paid in zip(theirs, data.returns, strict=True):
        assert episode.rewards.sum() == pytest.approx(paid)
        assert np.flatnonzero(episode.terminations | episode.truncations).tolist() == [len(episode) - 1]
        for space, values, count in (
            (theirs.observation_space, episode.observations, len(episode) + 1),
            (theirs.action_space, episode.actions, len(episode)),
        ):
            assert [value in space for value in iterate(batch_space(space, count), values)] == [True] * count
    for source in ("plant/logs-v0", theirs, store / "plant" / "logs-v0"):
        back = Dataset.from_minari(source)
        assert back.spec.to_dict() == data.spec.to_dict() and back.metadata == data.metadata
        assert back.arrays().keys() == data.arrays().keys()
        for key, array in data.arrays().items():
            assert np.array_equal(back.arrays()[key], array), key


def test_minaris_own_selections_and_combinations_keep_the_team():
    data = logs("masks and a state")
    first, second = data.to_minari("first-v0"), data.to_minari("second-v0")
    assert np.array_equal(Dataset.from_minari(first.filter_episodes(lambda e: e.id > 8)).returns, data.returns[9:])
    both = Dataset.from_minari(minari.combine_datasets([first, second], "both-v0"))
    assert np.array_equal(both.rewards, np.tile(data.rewards, (2, 1)))
    assert np.array_equal(both.states, np.tile(data.states, (2, 1)))


def collected(env, episodes=3, **options):
    env = minari.DataCollector(env, **options)
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not any(map(np.all, env.step(env.action_space.sample())[2:4])):
            pass
    return env.create_dataset("theirs-v0")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_we_read_what_minari_collects(data_format, store):
    if data_format == "arrow":
        pytest.importorskip("pyarrow", "21", "Minari writes with an option that earlier ones lack")
    theirs = collected(gymnasium.make("CartPole-v1"), data_format=data_format)
    data = Dataset.load(store / "theirs-v0")
    assert np.array_equal(data.observations[:, 0], np.concatenate([episode.observations for episode in theirs]))
    assert np.array_equal(data.actions[:, 0], np.concatenate([episode.actions for episode in theirs]))
    assert data.team_ended.sum() == 3 and data.returns.tolist() == data.lengths.tolist()
    assert (data.spec.name, data.spec.horizon) == ("CartPole-v1", 500)
    assert data.spec.observation_spaces["agent_0"] == theirs.observation_space


def test_a_collected_team_is_read_as_it_is_recorded():
    make_env = partial(gymnasium.make, "rware:rware-tiny-2ag-v2", max_steps=6)
    collected(gymnasium.wrappers.TransformReward(make_env(), np.array))  # Minari cannot store a list
    data, recorded = Dataset.from_minari("theirs-v0"), record(make_env(), episodes=3)
    assert data.spec.describe_shapes() == recorded.spec.describe_shapes() and data.spec.horizon == 6
    assert np.array_equal(data.truncated, recorded.truncated) and not data.terminated.any()


def test_an_agent_of_a_team_leaves_at_its_own_flag():
    env, counts = Counter(), np.array([[0], [1], [2], [3]], np.float32)
    steps = {"rewards": np.array([[1.0, 0]] * 3), "terminations": np.array([[0, 0], [1, 0], [1, 0]], bool)}
    actions, truncations = (np.ones(3, int), np.zeros(3, int)), np.zeros(3, bool)
    episode = minari.data_collector.EpisodeBuffer(
        observations=(counts, 0 * counts), actions=actions, truncations=truncations, **steps
    )
    options = {"observation_space": env.observation_space, "action_space": env.action_space}
    data = Dataset.from_minari(minari.create_dataset_from_buffers("team-v0", [episode], **options))
    assert data.rewards.tolist() == [[1, 0], [1, 0], [0, 0]] and data.alive[:, 0].tolist() == [1, 1, 0, 0]
    assert data.terminated.tolist() == [[0, 0], [1, 0], [0, 0]] and data.truncated[-1].tolist() == [0, 1]


def test_masks_that_the_logged_actions_break_are_ignored():
    collected(gymnasium.wrappers.TimeLimit(TaxiEnv(), 20), record_infos=True)
    data = Dataset.from_minari("theirs-v0")
    assert data.masks.all() and data.metadata["ignored_masks"]


def test_collected_masks_of_parts_are_read():
    env = minari.DataCollector(OnePanel(ACTIONS["multi-discrete"], MaskedPanel), record_infos=True)
    info = env.reset(seed=0)[1]
    for _ in range(4):
        info = env.step(env.action_space.sample(info["action_mask"]))[4]
    data = Dataset.from_minari(env.create_dataset("theirs-v0"))
    assert data.masks[:, 0].sum(1).tolist() == (6 - 2 * data.observations[:, 0, 0]).tolist()


def test_notes_of_your_own_do_not_make_a_folder_minaris(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "metadata.json").write_text("{}")
    with pytest.raises(FileFormatError, match="a folder without"):
        Dataset.load(folder)


def test_what_cannot_be_read_is_named(store):
    with pytest.raises(FileNotFoundError, match="download_dataset"):
        Dataset.from_minari("absent-v0")
    collected(gymnasium.make("CartPole-v1"))
    folder = store / "theirs-v0" / "data"
    notes = json.loads((folder / "metadata.json").read_bytes())
    image = minari.serialization.serialize_space(spaces.Box(0, 255, (64, 64, 3), np.uint8))
    for changed, error, cause in (
        ({key: value for key, value in notes.items() if key != "action_space"}, FileFormatError, "If you trust it"),
        (notes | {"observation_space": image}, SpaceError, "images are unsupported"),
        (notes | {"total_steps": 10**13}, FileFormatError, "GiB"),
        (notes | {"total_episodes": 9}, FileFormatError, "cut off"),
    ):
        (folder / "metadata.json").write_text(json.dumps(changed))
        with pytest.raises(error, match=cause):
            Dataset.load(folder)


def test_nothing_is_replaced_or_left_half_written(store, tmp_path):
    data = logs("deaths")
    for write, name in ((Dataset.to_minari, "logs-v0"), (Dataset.to_vault, tmp_path / "logs.vlt" / "Good")):
        with pytest.raises(ConfigError, match="JSON"):
            write(replace(data, metadata={"bad": object()}), name)
        write(data, name)
        with pytest.raises(FileExistsError):
            write(logs("mixed"), name)
    assert [path.name for path in store.iterdir()] == ["logs-v0"]
    with pytest.raises(ConfigError, match="Minari id"):
        data.to_minari("../logs-v0")


@every_kind
def test_flashbax_reads_our_vault_and_so_do_we(name, tmp_path):
    vault = pytest.importorskip("flashbax.vault")
    (data := logs(name)).to_vault(tmp_path / "logs.vlt" / "Good")
    theirs, now = vault.Vault("logs.vlt", rel_dir=str(tmp_path), vault_uid="Good").read().experience, data.step_frames
    for found, expected in (
        (theirs["observations"], data.observations[now]),
        (theirs["actions"], data.actions),
        (theirs["rewards"], data.rewards),
        (theirs["infos"]["state"], data.states[now]),
    ):
        assert np.allclose(found[0], expected)
    over = np.maximum(theirs["terminals"], theirs["truncations"])[0].all(1)
    assert np.flatnonzero(over).tolist() == (data.lengths.cumsum() - 1).tolist()

    back = Dataset.load(tmp_path / "logs.vlt")
    assert back.spec.action_spaces == data.spec.action_spaces and back.metadata == data.metadata
    assert np.array_equal(back.observations[now], data.observations[now]) and not back.has_final.any()
    for key in ("lengths", "actions", "rewards", "terminated", "truncated", "alive", "filled"):
        assert np.array_equal(getattr(back, key), getattr(data, key)), key


@every_kind
def test_a_data_frame_has_a_row_for_each_action(name):
    data = logs(name)
    rows = data.to_dataframe(next_observations=True, states=True, masks=True)
    assert len(rows) == data.alive[data.step_frames].sum()
    by_step = rows.groupby(["episode", "step"]).reward.mean()
    assert by_step.groupby("episode").sum().to_numpy() == pytest.approx(data.returns, abs=1e-4)
    steps, agents = np.nonzero(data.alive[data.step_frames])
    assert rows.agent.tolist() == [data.spec.agents[agent] for agent in agents]
    decoded = data.spec.decode(data.observations[data.step_frames[steps[-1]]])[rows.agent.iloc[-1]]
    assert rows.iloc[-1][list(decoded)].tolist() == pytest.approx(list(decoded.values()))


def test_a_table_comes_back_in_its_own_columns():
    rows = from_rows().to_dataframe(next_observations=True)
    columns = ["level", "sky", "pump", "speed"]
    pd.testing.assert_frame_equal(rows[columns], ROWS[columns], check_dtype=False)
    assert rows.filled.tolist() == [0, 0, 0, 0, 1, 1, 0, 0] and rows["next sky"].tolist()[:2] == ["rain", "rain"]
    assert rows["next level"][6:].isna().all()
    clashing = from_rows(ROWS.rename(columns={"level": "reward"})).to_dataframe()
    assert (clashing.reward[0], clashing._reward[0]) == (0.5, 1)


def test_a_data_frame_shows_the_parts_of_an_action_and_reads_back():
    rows = logs("scores").to_dataframe()
    assert set(rows["action[0]"]) == {2, 3, 4} and rows["action[1]"].between(0, 1).all()
    data = logs("masks and a state")
    columns = {"agent": "agent", "time": "step", "episode": "episode", "terminated": "terminated"}
    seen = list(data.spec.feature_names["a"])
    back = Dataset.from_table(data.to_dataframe(), action="action[0]", reward="reward", observations=seen, **columns)
    assert np.array_equal(back.actions, data.actions) and np.array_equal(back.team_ended, data.team_ended)
