"""Tables as people keep them."""

import io
import math

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from marl_wm_envs import ActionError, ConfigError, DataError, Dataset, FileFormatError, make, record

CLEAN = """time,room,degrees,mode,heater,reward
2024-03-01 10:00,hall,20.5,eco,on,-1.5
2024-03-01 10:00,attic,18,away,off,-2
2024-03-01 11:00,hall,,eco,off,-0.5
2024-03-01 11:00,attic,17.5,eco,on,-3
2024-03-01 12:00,hall,21.25,,off,0
2024-03-01 12:00,attic,19,away,on,-1
"""
COLUMNS = {"agent": "room", "time": "time", "action": "heater", "reward": "reward", "horizon": 3}


def frame(text=CLEAN):
    return pd.read_csv(io.StringIO(text))


@pytest.fixture
def read(tmp_path):
    def from_text(text, **changes):
        (path := tmp_path / "logs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Dataset.from_table(path, **COLUMNS | changes)

    return from_text


def assert_same(data, other):
    assert data.spec.feature_names == other.spec.feature_names
    np.testing.assert_equal(data.arrays(), other.arrays())


def hourly(hours, **columns):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    return pd.DataFrame({"time": times, "x": np.sin(hours), "a": np.cos(hours), "r": 1.0} | columns)


def single(table, **changes):
    return Dataset.from_table(table, **{"time": "time", "action": "a", "reward": "r"} | changes)


def test_a_long_table_by_hand(read):
    data = read(CLEAN)
    assert data.spec.agents == ("attic", "hall") and data.lengths.tolist() == [3] and not data.has_final[0]
    assert data.spec.feature_names["hall"] == ("degrees", "mode = away", "mode = eco", "mode is missing")
    assert data.observations[0].tolist() == [[18, 1, 0, 0], [20.5, 0, 1, 0]]
    assert data.actions.tolist() == [[0, 1], [1, 0], [1, 0]] and data.returns.tolist() == [-4]
    np.testing.assert_equal(data.spec.decode(data.observations[1])["hall"], {"degrees": math.nan, "mode": "eco"})
    np.testing.assert_equal(data.spec.decode(data.observations[2])["hall"], {"degrees": 21.25, "mode": math.nan})


SAVED = {
    "a mark and Windows' line ends": lambda text: ("\ufeff" + text.replace("\n", "\r\n"), {}),
    "semicolons and decimal commas": lambda text: (text.replace(",", ";").replace(".", ","), {"decimal": ","}),
    "tabs": lambda text: (text.replace(",", "\t"), {}),
    "spaces": lambda text: (text.replace(",", " , "), {}),
    "a title": lambda text: ("Heating log,,\n\n" + text, {}),
    "empty rows and columns": lambda text: (text.replace("\n", ",,\n") + ",,,,,,,\n\n", {}),
    "words for empty cells": lambda text: (text.replace(",,", ",#N/A,"), {}),
    "a row twice": lambda text: (text + text.splitlines()[2], {}),
    "reversed": lambda text: ("\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]), {}),
    "another encoding": lambda text: (text.encode("utf-16"), {"encoding": "utf-16"}),
    "dates with dots": lambda text: (text.replace("2024-03-01", "13.03.2024"), {}),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_a_spreadsheet_saves_it(read, way):
    text, options = SAVED[way](CLEAN)
    assert_same(read(text, **options), read(CLEAN))


def test_parquet_and_dataframes(read, tmp_path):
    table = frame().assign(time=lambda t: pd.to_datetime(t["time"]), mode=lambda t: t["mode"].astype("category"))
    table.to_parquet(tmp_path / "logs.parquet")
    for source in (table, table.set_index(["time", "room"]), tmp_path / "logs.parquet"):
        assert_same(Dataset.from_table(source, **COLUMNS), read(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("17.5", "17.5°C", r"logs.csv, row 5, column 'degrees': '17.5°C' is not a number"),
        ("17.5", '"17,5"', r"row 5, column 'degrees'.*decimal=','"),
        ("-3", "inf", r"row 5, column 'reward'"),
        ("17.5,eco", "17.5,Eco", "column 'mode'.*use one spelling"),
        ("11:00,attic", "11:00,attic.", "column 'room'.*use one spelling"),
        ("11:00,attic", "11:00,", r"row 5, column 'room': the cell is empty"),
        ("11:00,attic", "10:00,attic", r"row [35], column 'time': row [35] has other values"),
        ("2024-03-01 11:00,attic", "noon,attic", r"row 5, column 'time': 'noon' is not a time"),
        ("2024-03-01", "01/03/2024", "day or the month first"),
        ("11:00,attic", "11:00+01:00,attic", "has no time zone"),
        ("heater", "Heater", "no column 'heater'. Did you mean 'Heater'"),
        ("mode", "degrees", "two columns called 'degrees'"),
        ("on,-3", "on,-3,7", "as many cells"),
    ],
)
def test_errors_name_the_cause(read, old, new, message):
    with pytest.raises((DataError, FileFormatError), match=message):
        read(CLEAN.replace(old, new))


def test_other_refusals(read, tmp_path):
    with pytest.raises(FileFormatError, match="pass its encoding"):
        read(CLEAN.replace("hall", "salón").encode("cp1252"))
    with pytest.raises(DataError, match="no rows"):
        read(CLEAN.splitlines()[0])
    with pytest.raises(ConfigError, match="is an action"):
        read(CLEAN, exogenous="heater")
    with pytest.raises(FileFormatError, match=r"Dataset\.from_table"):
        Dataset.load(tmp_path / "logs.csv")
    with pytest.raises(DataError, match="limit for categories"):
        single(hourly(np.arange(100), note=[f"note {'x' * n}" for n in range(100)]))


def test_a_wide_table_with_a_reward_function():
    table = pd.DataFrame({"t1": [20, 21, 23.5], "t2": [25, 24, 22.5], "h1": [0.5, 1, 0], "h2": [0, 0.25, 0.75]})
    wide = {"action": {"a": "h1", "b": "h2"}, "observations": {"a": "t1", "b": ["t2", "t1"]}, "horizon": 3}
    data = Dataset.from_table(table, **wide, reward=lambda t: {"a": -abs(t.t1 - 22), "b": -abs(t.t2 - 22)})
    assert data.spec.feature_names == {"a": ("t1",), "b": ("t2", "t1")}
    assert data.rewards.tolist() == [[-2, -3], [-1, -2], [-1.5, -0.5]] and data.actions[1].tolist() == [[1], [0.25]]
    by_row = Dataset.from_table(table, **wide, reward=lambda row: 1 if row["t1"] > 20.5 else 0)
    assert by_row.rewards.tolist() == [[0, 0], [1, 1], [1, 1]]


def test_several_action_columns():
    table = hourly(np.arange(4), a=["up", "down", "up", "down"], b=[1, 2, 3, 1])
    spec = (data := single(table, action=["a", "b"], horizon=4)).spec
    assert spec.action_spaces["agent_0"] == spaces.Discrete(6) and data.actions[:, 0].tolist() == [3, 1, 5, 0]
    assert spec.decode_actions({"agent_0": 5}) == {"agent_0": {"a": "up", "b": 3}}
    assert spec.encode_actions({"agent_0": {"b": 2, "a": "down"}}) == {"agent_0": 1}
    with pytest.raises(ActionError, match="sideways"):
        spec.encode_actions({"agent_0": ("sideways", 1)})
    amounts = single(table.assign(b=[0.5, 2, 3, 1]), action=["a", "b"], horizon=4)
    assert amounts.actions[:, 0].tolist() == [[1, 0.5], [0, 2], [1, 3], [0, 1]]


def test_gaps_end_episodes_and_days_cut_them():
    data = single(hourly(np.r_[0:60, 70:80]))
    assert data.lengths.tolist() == [24, 24, 12, 10] and data.has_final.tolist() == [True, True, False, False]
    assert not data.terminated.any()
    assert data.spec.decode(data.observations[5])["agent_0"]["time of day"] == 5 and data.spec.exogenous == (1, 2)


def test_the_week_needs_two_weeks_and_the_clock_can_be_left_out():
    data = single(hourly(np.arange(24 * 15)))
    assert data.spec.decode(data.observations[data.first_frames[2]])["agent_0"]["day of week"] == "Wednesday"
    assert single(hourly(np.arange(24 * 15)), clock=False).spec.feature_names == {"agent_0": ("x",)}


def test_the_night_when_the_clocks_go_back():
    times = pd.date_range("2024-10-26 12:00", periods=24, freq="h", tz="Europe/Berlin")
    table = hourly(np.arange(24), time=times.map(pd.Timestamp.isoformat)).sample(frac=1, random_state=0)
    data = single(table, horizon=24)
    hours = [data.spec.decode(seen)["agent_0"]["time of day"] for seen in data.observations[13:17]]
    assert data.lengths.tolist() == [24] and hours == [1, 2, 2, 3]
    in_utc = single(table.assign(time=pd.to_datetime(table["time"], utc=True)), horizon=24, zone="Europe/Berlin")
    assert_same(in_utc, data)
    with pytest.raises(DataError, match="offsets"):
        single(table.assign(time=table["time"].str[:19]))


def test_a_missing_row_is_filled_and_not_learned_from_and_a_long_absence_is_one():
    table = pd.concat([hourly(np.arange(12), who="a"), hourly(np.r_[0:2, 3:5, 10:12], who="b")])
    data = single(table, agent="who", horizon=12)
    assert np.flatnonzero(data.filled).tolist() == [2] and math.isnan(data.spec.decode(data.observations[2])["b"]["x"])
    assert np.flatnonzero(~data.alive[:12, 1]).tolist() == [5, 6, 7, 8, 9] and not data.terminated.any()


@pytest.mark.parametrize("resets", [False, True])
def test_a_plant_that_is_reset_each_night_has_no_step_across_it(resets):
    rng, hours = np.random.default_rng(0), np.arange(24 * 40)
    walk = rng.normal(0, 0.1, (40, 24))
    walk = walk.cumsum(1) + rng.normal(0, 2, (40, 1)) if resets else walk.cumsum()
    table = hourly(hours, x=walk.ravel(), day=hours // 24, weather=np.sin(hours / 9))
    assert single(table, episode="day", exogenous="weather").has_final.sum() == (0 if resets else 39)


def test_live_rows_are_written_as_the_logs_were(read):
    data, table = read(CLEAN), frame().assign(unknown="?")
    for step, (_, rows) in enumerate(table.groupby("time")):
        live = data.spec.encode(rows)
        np.testing.assert_array_equal([live[agent] for agent in data.spec.agents], data.observations[step])
        np.testing.assert_equal(data.spec.encode(data.spec.decode(live)), live)
    with pytest.raises(DataError, match="'mode' is 'party'"):
        data.spec.encode({"hall": {"degrees": 20, "mode": "party"}})
    with pytest.raises(DataError, match="has no 'degrees'"):
        data.spec.encode({"hall": {"mode": "eco"}})


def test_a_later_table_gets_the_first_ones_categories(read):
    first = read(CLEAN)
    later = Dataset.from_table(frame().assign(mode="eco", heater="on"), task=first.spec)
    assert later.spec.feature_names == first.spec.feature_names and (later.actions == 1).all()
    assert math.isnan(first.spec.decode(later.observations[1])["hall"]["degrees"])
    assert Dataset.join([first, Dataset.from_table(frame().assign(heater="on"), **COLUMNS)]).actions[3:].all()


def test_names_and_marks_survive_a_file(tmp_path):
    data = Dataset.from_table(frame().assign(trial=["yes", "no", "", "TRUE", "0", "1"]), **COLUMNS, randomised="trial")
    data.save(tmp_path / "data.h5")
    loaded = Dataset.load(tmp_path / "data.h5")
    assert_same(loaded, data)
    assert loaded.spec.table == data.spec.table and loaded.randomised.tolist() == [[0, 1], [1, 0], [1, 0]]


def test_a_table_of_a_built_in_task_gets_its_layout():
    logs = record(make("cn/2"), None, 3, seed=0)
    table = pd.DataFrame(logs.observations[logs.step_frames].reshape(2 * logs.n_transitions, -1)).assign(
        who=list(logs.spec.agents) * logs.n_transitions,
        game=logs.step_episodes.repeat(2),
        a=logs.actions.ravel(),
        r=logs.rewards.ravel(),
    )
    data = Dataset.from_table(table, agent="who", episode="game", action="a", reward="r", task="cn/2")
    assert data.spec.layout.observations == logs.spec.layout.observations
    np.testing.assert_array_equal(data.observations[data.step_frames], logs.observations[logs.step_frames])
    with pytest.raises(DataError, match="cn/2 has"):
        Dataset.from_table(table.assign(more=1), agent="who", episode="game", action="a", reward="r", task="cn/2")


def test_real_games_end_where_their_rows_do(real_logs):
    path = real_logs / "tables" / "dilemma.csv"
    data = Dataset.from_table(path, agent="player", time="round", episode="game", action="move", reward="payoff")
    table = pd.read_csv(path)
    assert sorted(data.lengths) == sorted(table.groupby("game")["round"].nunique())
    assert data.rewards.sum(dtype=float) == pytest.approx(table["payoff"].sum(), rel=1e-5)
    assert data.team_ended.sum() > 0.99 * data.n_episodes


def test_a_reward_function_gets_the_same_table_from_a_file(read):
    text = CLEAN.replace("hall", "1").replace("attic", "2")
    for reward in (lambda t: (t["room"] == 1) * t["time"].dt.hour, lambda row: row.time.hour if row.room == 1 else 0):
        for data in (read(text, reward=reward), Dataset.from_table(frame(text), **COLUMNS | {"reward": reward})):
            assert data.rewards.tolist() == [[10, 0], [11, 0], [12, 0]]


def test_rewards_by_agent_go_by_name_and_must_be_there():
    table, wide = hourly(np.arange(4), b=0.5), {"action": {1: "a", 2: "b"}, "horizon": 4}
    assert single(table, **wide, reward=lambda t: {2: 200 * t.r, 1: 100 * t.r}).rewards[0].tolist() == [100, 200]
    with pytest.raises(ConfigError, match="the agents are"):
        single(table, **wide, reward=lambda t: {1: t.r})
    with pytest.raises(DataError, match="Write 0"):
        single(table.assign(r=[None, None, None, 1]))


def test_categories_that_look_like_numbers_and_numbers_with_units():
    table = hourly(np.arange(30), a=["none", "1", "2"] * 10, net=["2G", "3G"] * 15)
    spec = (data := single(table, clock=False)).spec
    assert data.filled is None and spec.feature_names["agent_0"] == ("x", "net = 2G", "net = 3G")
    assert spec.decode_actions(spec.encode_actions({"agent_0": {"a": 2}})) == {"agent_0": {"a": "2"}}
    with pytest.raises(DataError, match="'0 m3/h' is not a number"):
        single(table.assign(net=[f"{n} m3/h" for n in range(30)]))


@pytest.mark.parametrize(
    ("form", "given"),
    [
        ("%Y/%m/%d %H:%M", None),
        ("%Y-%m-%d %H:%M:%S UTC", None),
        ("%Y-%m-%dT%H:%M:%S-05:30", "%Y-%m-%dT%H:%M:%S%z"),
        ("%d.%m.%Y %H:%M +01:00", "%d.%m.%Y %H:%M"),
    ],
)
def test_a_live_row_may_be_written_as_the_tables_own(form, given):
    table = hourly(np.arange(30), x=["20,5", "-", "19,25"] * 10, who=1.0)
    table["time"] = table["time"].dt.strftime(form)
    data = single(table, agent="who", time_format=given, decimal=",", zone="Asia/Tokyo", horizon=30)
    for step in (0, 1, 17):
        np.testing.assert_array_equal(data.spec.encode(table.iloc[[step]])["1"], data.observations[step, 0])


def test_jitter_polling_and_whole_dates():
    rng, hours = np.random.default_rng(0), np.arange(240)
    assert single(hourly(hours + rng.uniform(-1, 1, 240) / 6)).spec.horizon == 24
    polled = pd.concat([hourly(hours + turn / 3, who=turn, x=hours) for turn in range(3)])
    data = single(polled, agent="who")
    assert data.n_transitions == 240 and (data.observations[data.step_frames, :, 0] == hours[:, None]).all()
    days = hourly(24 * hours).assign(time=lambda t: t["time"].dt.strftime("%Y%m%d").astype(int))
    assert single(days, horizon=240).lengths.tolist() == [240]


def test_a_later_table_may_lack_an_agent_and_readings_and_have_more_columns(read):
    table = frame().query("room == 'hall'").assign(degrees=None, mode=None, note=["a", "b", "c"])
    later = Dataset.from_table(table, task=(spec := read(CLEAN).spec))
    assert later.alive[0].tolist() == [False, True] and later.spec.feature_names == spec.feature_names
    np.testing.assert_equal(spec.decode(later.observations[0])["hall"], {"degrees": math.nan, "mode": math.nan})


def test_a_large_team_learns_from_steps_in_which_a_few_rows_are_missing():
    table = pd.concat([hourly(np.arange(50), who=who) for who in range(40)]).sample(frac=0.95, random_state=0)
    data = single(table, agent="who")
    assert data.filled is None or data.filled.mean() < 0.15
