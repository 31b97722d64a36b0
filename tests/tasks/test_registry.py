import subprocess
import sys

import pettingzoo
import pytest

from marl_wm_envs import ConfigError, MissingDependencyError, ResetNeededError, make, scripted_policy
from marl_wm_envs.tasks.registry import EXAMPLES, task_spec


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_spec_carries_its_name_and_a_layout(name):
    spec = task_spec(name)
    assert spec.name == name and spec.layout


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cn3", "Did you mean 'cn/3'"),
        ("lbf/6x8-2p-1f", "Names have the forms lbf/<size>x<size>"),
        ("cn/6", "2 to 5 agents, not 6"),
        ("lbf/4x4-2p-1f", "a side of 5 to 19"),
        ("smax/3M", "Did you mean 'smax/3m'"),
        ("lbf/botom", "Did you mean 'lbf/bottom'"),
        ("mamujoco/Ant-4x2", "Did you mean 'mamujoco/ant-4x2'"),
        ("smax/99999999m", "1 to 30 units"),
        ("smacv2/zerg_6_vs_5", "at least as many enemies"),
        ("lbf/bottom-sight0", "sight must be"),
        ("lbf/6x6-2p-1f-hidden", "fixed place"),
        ("mamujoco/hopper-3x1-heading90", "options of the Ant"),
        ("mamujoco/ant-4x2-mass0", "mass must be"),
        ("smax/" + "1m" * 200, "at most 200 characters"),
        (None, "expected a task's name"),
    ],
)
def test_a_wrong_name_is_explained(name, cause):
    with pytest.raises(ConfigError, match=cause):
        make(name)


@pytest.mark.parametrize(
    ("name", "options", "canonical"),
    [
        ("lbf/right", {"sight": 2}, "lbf/right-sight2"),
        ("lbf/6x6-2p-1f-coop-sight5", {}, "lbf/6x6-2p-1f-coop"),
        ("smax/3m", {"sparse": True}, "smax/3m-sparse"),
        ("smax/3m-sparse", {"sparse": True}, "smax/3m-sparse"),
        ("mamujoco/ant-4x2-mass1.50", {"heading": -90, "gravity": 1}, "mamujoco/ant-4x2-heading270-mass1.5"),
    ],
)
def test_an_option_is_part_of_the_name(name, options, canonical):
    assert make(name, **options).task_spec.name == make(canonical).task_spec.name == canonical


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("cn/2", {"sight": 2}, "has no option 'sight'"),
        ("lbf/right-sight1", {"sight": 2}, "sight twice"),
        ("smax/3m", {"sparse": "no"}, "True or False"),
    ],
)
def test_a_wrong_option_is_explained(name, options, cause):
    with pytest.raises(ConfigError, match=cause):
        make(name, **options)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("smax/3m", "jaxmarl", "smax"), ("mamujoco/ant-4x2", "mujoco", "mujoco")]
)
def test_a_missing_extra_says_how_to_get_it(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingDependencyError, match=rf"pip install 'marl-wm-envs\[{extra}\]'"):
        make(name)


@pytest.mark.skipif(not hasattr(pettingzoo, "make"), reason="PettingZoo has a registry from 1.27 on")
def test_pettingzoos_registry_makes_our_tasks():
    env = pettingzoo.make("parallel", "marl_wm/lbf-bottom-left-v0", sight=2, render_mode="rgb_array")
    assert (env.task_spec.name, env.render_mode) == ("lbf/bottom-left-sight2", "rgb_array")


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
        "smac/3m": (30, 48, 9, 60),
        "smac/8m": (80, 168, 14, 120),
        "smac/5m_vs_6m": (55, 98, 12, 70),
        "smac/2s3z": (80, 120, 11, 120),
        "smac/3s5z_vs_3s6z": (136, 230, 15, 170),
        "smac/2c_vs_64zg": (332, 342, 70, 400),
        "smacv2/protoss_5_vs_5": (92, 130, 11, 200),
        "smacv2/zerg_5_vs_5": (82, 120, 11, 200),
        "smacv2/terran_5_vs_5": (82, 120, 11, 200),
    }.items(),
)
def test_smac_maps_have_the_games_sizes(name, sizes):
    spec = task_spec(name)
    assert (spec.observation_sizes[0], spec.state_size, spec.action_counts[0], spec.horizon) == sizes


def test_tasks_data_and_streams_import_no_torch_and_no_extra(tmp_path):
    script = """
import sys
from marl_wm_envs import Dataset, TaskStream, make, record, scripted_policy
for name in ("cn/2", "lbf/6x6-2p-1f-coop"):
    env = make(name, render_mode="rgb_array")
    record(env, scripted_policy(name), episodes=1).save("logs.h5")
    env.render()
    Dataset.load("logs.h5")
stream = TaskStream.named("grid-cn")
stream.datasets("medium", episodes=1), record(stream, episodes=1)
print(bool({"torch", "jax", "mujoco", "tensorstore"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"
