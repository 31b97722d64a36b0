"""Tasks that the library knows nothing of. benchmarks/foreign.py measures what is learned in them."""

from importlib import import_module

import pytest

from conformance import check_seeding, check_spaces
from fitted import tiny
from marl_wm_agents import CQL, CQLConfig
from marl_wm_envs import SolarShaping, WorldModel, WorldModelEnv, evaluate, record, report


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("simple_speaker_listener_v4", {}),
        ("simple_speaker_listener_v4", {"continuous_actions": True}),
        ("simple_reference_v3", {}),
        ("simple_tag_v4", {}),
    ],
)
def test_record_fit_report_and_train(task, options, unfused):
    real = import_module(f"mpe2.{task}").parallel_env(max_cycles=5, **options)
    data = record(real, episodes=30)
    model = WorldModel.fit(data, tiny(updates=3, members=2), device="cpu")
    imagined = WorldModelEnv(model)
    assert data.spec.layout is None and imagined.possible_agents == real.possible_agents
    assert all(imagined.action_space(agent) == real.action_space(agent) for agent in real.possible_agents)
    for check in (check_spaces, check_seeding):
        check(lambda: SolarShaping(imagined))

    agent = CQL(CQLConfig(rollout_episodes=4, batch_size=8), device="cpu").learn(data, 2, model=model)
    assert report(model, data, agent, episodes=4).warnings  # three updates make no good model
    assert evaluate(real, agent, 2).lengths.tolist() == [5, 5]
