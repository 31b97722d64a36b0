"""Short fits on the real simulators' logs, and on real StarCraft logs. benchmarks/ has the full ones."""

import numpy as np
import pytest

from fitted import tiny
from marl_wm_envs import Dataset, WorldModel, WorldModelConfig, evaluate, make, record, report, scripted_policy
from marl_wm_envs.core.policy import RandomPolicy

HEALTH = [0, 4, 8, 12, 15, 18]  # columns of 3m's state, the enemies' last


@pytest.mark.parametrize(
    ("task", "episodes", "updates", "slack"), [("lbf/5x5-2p-1f-coop", 600, 1500, 0.12), ("cn/2", 300, 600, 2.0)]
)
def test_policies_that_were_not_logged_are_valued_as_in_the_simulator(task, episodes, updates, slack):
    data = record(make(task), scripted_policy(task, 0.7), episodes, seed=0)
    model = WorldModel.fit(data, WorldModelConfig(updates=updates, members=2), device="cpu")
    for noise in (0, 1):
        policy = scripted_policy(task, noise)
        imagined, real = model.rollout(None, policy, None, 500).returns.mean(), evaluate(make(task), policy, 200).mean
        assert imagined == pytest.approx(real, abs=slack)


class Peaceful(RandomPolicy):
    def act_batch(self, observations, masks):
        return super().act_batch(observations, masks & (np.arange(9) < 6))


def test_a_model_of_starcraft_logs_keeps_the_games_books(real_logs):
    data = Dataset.load(real_logs / "pymarl/smac-3m-medium.h5", "smac/3m").select(range(400))
    model = WorldModel.fit(data, tiny(updates=600, members=2), device="cpu")
    first = report(model, data).measures["error_by_horizon"][0]
    assert first["model"] < 0.5 * first["no_change"]

    peace, war = (model.rollout(None, kind(data.spec), None, 50) for kind in (Peaceful, RandomPolicy))
    assert peace.returns.mean() < 0.5 < war.returns.mean()
    assert (np.diff(war.states[..., HEALTH], axis=1) <= 0).all()
    assert war.terminated.any()
    assert not war.observations[:, :-1][~war.alive[:, :-1] & war.taken[..., None]][:, -1].any()
