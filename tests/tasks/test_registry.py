import subprocess
import sys

import pytest

from marl_wm_envs import ConfigError, ResetNeededError, make, scripted_policy
from marl_wm_envs.tasks.registry import FAMILIES, task_spec


@pytest.mark.parametrize("name", [name for family in FAMILIES for name in family.examples])
def test_a_spec_carries_its_name_and_a_layout(name):
    assert task_spec(name).name == name and task_spec(name).layout.state


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cn3", "Did you mean 'cn/3'"),
        ("lbf/6x8-2p-1f", "Names have the forms lbf/<size>x<size>"),
        ("cn/6", "2 to 5 agents, not 6"),
        ("lbf/4x4-2p-1f", "a side of 5 to 19"),
        ("smac/3m", r"no simulator here; .*Dataset\.load"),
        (None, "expected a task's name"),
    ],
)
def test_a_wrong_name_is_explained(name, cause):
    with pytest.raises(ConfigError, match=cause):
        make(name)


def test_what_a_task_lacks_is_explained():
    with pytest.raises(ConfigError, match="no scripted policy"):
        scripted_policy("smac/3m")
    with pytest.raises(ConfigError, match="render_mode must be None or 'rgb_array'"):
        make("cn/2", render_mode="human")


@pytest.mark.parametrize("call", ["state", "render"])
def test_there_is_nothing_to_show_before_reset(call):
    with pytest.raises(ResetNeededError, match=rf"{call}\(\) was called before reset"):
        getattr(make("cn/2", render_mode="rgb_array"), call)()


@pytest.mark.parametrize(
    ("name", "sizes"),
    {
        "3m": (30, 48, 9, 60),
        "8m": (80, 168, 14, 120),
        "5m_vs_6m": (55, 98, 12, 70),
        "2s3z": (80, 120, 11, 120),
        "3s5z_vs_3s6z": (136, 230, 15, 170),
    }.items(),
)
def test_smac_maps_have_the_games_sizes(name, sizes):
    spec = task_spec(f"smac/{name}")
    assert (spec.observation_sizes[0], spec.state_size, spec.action_counts[0], spec.horizon) == sizes


def test_tasks_and_data_import_no_torch(tmp_path):
    script = """
import sys
from marl_wm_envs import Dataset, make, record, scripted_policy
for name in ("cn/2", "lbf/6x6-2p-1f-coop"):
    env = make(name, render_mode="rgb_array")
    record(env, scripted_policy(name), episodes=1).save("logs.h5")
    env.render()
    Dataset.load("logs.h5")
print("torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"
