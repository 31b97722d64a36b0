"""The baselines learn tiny tasks, and have all that the base class promises."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl_wm_agents import BC, CQL, BCConfig, CQLConfig, MADiffConfig, MARIEConfig, export_onnx, load_agent, run_stream
from marl_wm_agents.networks.observer import ObserverEncoder
from marl_wm_agents.registry import METHODS
from marl_wm_envs import DataError, Dataset, Layout, Slot, WorldModel, WorldModelConfig, evaluate, make, record
from marl_wm_envs.core.onnx_policy import OnnxPolicy
from marl_wm_envs.core.spaces import MAX_FEATURES
from marl_wm_envs.training.run import Run
from toys import Corridor, Drift, Mixed, walk_right

NAMES = ("iql", "td3bc", "omar", "qmix", "bcq", "icq", "mappo-offline", "madt", "madiff", "marie", "odis", "hissd")
TINY = {"width": 8, "layers": 0, "batch_size": 8, "sequences": 4, "rollout_episodes": 4, "updates": 4}
QUICK = {"width": 16, "layers": 0, "batch_size": 64, "learning_rate": 0.01, "updates": 200}
# Random logs hold nothing worth copying, so whatever holds a method near the logs is weakened.
BOLD = {
    "td3bc": {"alpha": 25},
    "mappo-offline": {"clip": 0.9},
    "marie": {"cloning": 0.03, "model_updates": 150},
    "madt": {"optimism": 0.99},
    "madiff": {"optimism": 0.99, "updates": 300},
    "odis": {"updates": 300, "skills": 6},
    "bcq": {"threshold": 0.1, "epsilon": 0.05},
}
every_baseline = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.usefixtures("unfused")


def new(name, **settings):
    kind, own = METHODS.find(name), {"model_updates": 2} if name == "marie" else {}
    return kind(kind.config_type(**own | settings), device="cpu")


@cache
def logs(toy, episodes=12):
    return record(toy(), None, episodes, seed=0)


def toy_for(name):
    return Corridor if name == "qmix" else Mixed


def weights(agent):
    return torch.cat([parameter.flatten() for parameter in agent._networks().parameters()])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "hissd"])
def test_it_walks_the_corridor_from_random_logs(name):
    data = logs(Corridor, 400)
    agent = new(name, **QUICK | BOLD.get(name, {})).learn(data)
    assert data.returns.mean() < 0.15 and evaluate(Corridor(), agent, 40, seed=1).mean > 0.6


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("qmix", "hissd")])
def test_it_steers_a_box_from_random_logs(name):
    data = logs(Drift, 200)
    agent = new(name, **QUICK | BOLD.get(name, {})).learn(data)
    assert data.returns.mean() < -7 and evaluate(Drift(), agent, 40, seed=1).mean > -5


def test_hissd_plays_as_well_as_good_logs():
    """Its controller only clones, so it cannot pass them."""
    agent = new("hissd", **QUICK | {"updates": 60}).learn(record(Corridor(), walk_right, 30, seed=0))
    assert evaluate(Corridor(), agent, 20, seed=1).mean == 1


@every_baseline
@pytest.mark.parametrize("recurrent", [False, True])
def test_it_plays_legally_and_resumes_and_loads_exactly(name, recurrent, tmp_path):
    def interrupt(done):
        if done == 3:
            raise KeyboardInterrupt

    toy, settings = toy_for(name), TINY | {"recurrent": recurrent}
    agent, run = new(name, **settings).learn(logs(toy)), Run(tmp_path / "run", checkpoint_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        new(name, **settings).learn(logs(toy), run=run, after_update=interrupt)
    assert torch.equal(weights(new(name, **settings).learn(logs(toy), run=run)), weights(agent))

    agent.save(tmp_path / "agent")
    ours, theirs = (record(toy(), one, 3, seed=1) for one in (agent, load_agent(tmp_path / "agent", "cpu")))
    np.testing.assert_array_equal(ours.actions, theirs.actions)  # recording refuses an illegal action


@pytest.mark.parametrize("name", [name for name in NAMES if name != "qmix"])
def test_an_agent_acts_on_its_own_observations_alone(name):
    data = logs(Drift)
    policy, changed = new(name, **TINY).learn(data).policy(greedy=True), data.observations.copy()
    changed[:, 1] += 1
    before, after = (policy.act_batch(observations, data.masks) for observations in (data.observations, changed))
    np.testing.assert_allclose(before[:, 0], after[:, 0], atol=1e-6)
    assert (before[:, 1] != after[:, 1]).any()


@cache
def model_of_navigation():
    data = record(make("grid-cn/2"), None, 8, seed=0)
    return data, WorldModel.fit(data, WorldModelConfig(updates=2, width=8, members=2), device="cpu")


@every_baseline
def test_imagined_and_shaped_rewards_reach_it(name):
    data, model = model_of_navigation()
    variants = {"imagined_share": 0}, {}, {"shaping": "open"}
    logged, plain, shaped = (weights(new(name, **TINY | own).learn(data, model=model)) for own in variants)
    assert not torch.equal(logged, plain) and not torch.equal(plain, shaped)


def test_qmix_refuses_continuous_actions():
    with pytest.raises(DataError, match="QMIX needs discrete actions, but those of pusher are continuous"):
        new("qmix").learn(logs(Mixed))


@every_baseline
def test_it_learns_along_a_stream_of_growing_teams(name, tmp_path):
    tasks = ["grid-cn/2", "grid-cn/3"]
    datasets, agent = [record(make(task), None, 3, seed=0) for task in tasks], new(name, **TINY)
    assert np.isfinite(run_stream(agent, tasks, datasets=datasets, evaluations=1, episodes=1, out=tmp_path).performance)
    assert load_agent(tmp_path / "agent.safetensors").updates_done == 8
    if name == "hissd":  # the first task has no negatives
        assert [row["contrast"] > 0 for row in agent.metrics] == [False, True]
        assert (agent.scale.std > 0).all()  # the third agent's columns were constant in it


def test_hissd_takes_no_negatives_from_the_same_logs():
    assert new("hissd", **TINY).learn(logs(Drift)).learn(logs(Drift)).metrics[-1]["contrast"] == 0


def test_an_agent_of_format_1_still_pairs_the_entities_of_any_crowd():
    stored = Path(__file__).parents[1] / "compatibility/format-1/cql.safetensors"
    assert load_agent(stored, "cpu").config.paired_entities > MAX_FEATURES


def test_madt_reads_as_far_back_in_play_as_its_context():
    agent, rng = new("madt", **TINY, sequence_length=3).learn(logs(Drift)).policy(greedy=True), np.random.default_rng(0)
    observations, masks, memory = rng.normal(size=(4, 1, 2, 2)).astype("f"), logs(Drift).masks[:1], None
    for seen in observations:
        actions, memory = agent.act_with_memory(seen, masks, before := memory)
    for step, matters in enumerate([False, True, True]):
        other = before + np.float32(np.arange(3) == step)[:, None] * (np.arange(before.shape[3]) == 0)
        assert np.array_equal(agent.act_with_memory(seen, masks, other)[0], actions) != matters


@pytest.mark.parametrize("name", ["qmix", "bcq", "madt", "madiff", "odis"])
def test_one_with_its_own_way_to_act_is_exported(name, tmp_path):
    pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    toy = toy_for(name)
    export_onnx(policy := new(name, **TINY).learn(logs(toy)).policy(greedy=True), tmp_path / "policy.onnx")
    ours, theirs = (record(toy(), one, 2, seed=1).actions for one in (policy, OnnxPolicy(tmp_path / "policy.onnx")))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_the_papers_sizes_are_presets():
    assert (MADiffConfig.preset("paper", plan_steps=8).denoising_steps, MADiffConfig().denoising_steps) == (200, 4)
    config = MARIEConfig.preset("paper").model_config()
    assert (config.tokens, config.levels**3, config.layers, config.width) == (16, 512, 10, 256)


@pytest.mark.parametrize("kind", [BC, CQL])
def test_an_actor_in_a_crowd_aims_at_the_nearest(kind, tmp_path):
    rng, names = np.random.default_rng(0), [f"prize_{index}" for index in range(20)]
    slots = [Slot(name, "prize", "x y", True) for name in names]
    layout = Layout({"agent_0": slots}, targets={"agent_0": dict(enumerate(names))})
    seen = rng.uniform(-1, 1, (3000, 1, 20, 2))
    nearest = np.linalg.norm(seen, axis=3).argmin(2)
    actions = np.where(
        rng.random(nearest.shape) < (0.5 if kind is CQL else 0), rng.integers(20, size=nearest.shape), nearest
    )
    arrays = {"observations": seen.reshape(3000, 1, 40), "actions": actions, "rewards": 1.0 * (actions == nearest)}
    data = Dataset.from_arrays(**arrays, terminated=np.ones(3000), layout=layout, action_space=spaces.Discrete(20))
    config = (BCConfig if kind is BC else CQLConfig)(**QUICK | {"batch_size": 32})
    kind(config, device="cpu").learn(data).save(tmp_path / "agent")
    agent = load_agent(tmp_path / "agent", "cpu").policy(greedy=True)
    assert isinstance(agent.actors.groups[0].encoder, ObserverEncoder)
    assert (agent.act_batch(arrays["observations"], data.masks[data.step_frames]) == nearest).mean() > 0.85
