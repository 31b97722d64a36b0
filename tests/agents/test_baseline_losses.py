"""Each baseline's whole update, on two steps and with constant networks, against values worked out by hand.

Both agents take action 0 and then action 1, of three. The rewards are 1 and 2, the second step ends the task, and the
discount is a half.
"""

from math import e, exp, log
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import tensor

import marl_wm_agents as agents
from marl_wm_agents import Batch, Frames
from marl_wm_agents.algorithms import bcq, hissd, madiff, omar
from marl_wm_agents.batch import combine
from marl_wm_agents.networks import own_or_teams
from marl_wm_envs import record
from toys import Corridor

WIDTH, LN2 = 4, log(2)
HALF_ON_FIRST = [LN2, 0, 0]  # logits of the chances 1/2, 1/4 and 1/4
CLONING = 1.5 * LN2  # their mean cross-entropy of the two actions
WEIGHTED_CLONING = (1.6 * LN2 + 0.4 * 2 * LN2) / 2  # with the weights 2 and 1/2, divided by their mean
SUMMING = {"mixer.first.bias": 1, "mixer.second.bias": 1}


def two_steps():
    def frames(places, alive):
        places = tensor(places)
        seen = places[:, None, None].expand(2, 2, 2)
        return Frames(seen[:, 0], seen, torch.ones(2, 2, 3, dtype=bool), tensor(alive)[:, None].expand(2, 2))

    actions, yes = torch.eye(3)[:2, None].expand(2, 2, 3), torch.ones(2, dtype=bool)
    now, after = frames([0.0, 1], [True, True]), frames([1.0, 3], [True, False])
    return Batch(now, actions, tensor([1.0, 2]), after, yes, yes)


def losses(kind, constants, changed=lambda agent, batch: batch, **settings):
    """`constants` are biases by the end of their names. All other weights are zero, and all scales are one."""

    class Constant(kind):
        @torch.no_grad()
        def sample(self, index):
            self.replay.value_bounds.copy_(tensor([-99, 99]))
            for owner, network in vars(self).items():
                for name, weight in network.named_parameters(owner) if isinstance(network, torch.nn.Module) else ():
                    name = name.replace(".groups.0", "")
                    given = next((value for end, value in constants.items() if name.endswith(end)), 0)
                    weight.fill_(given if np.isscalar(given) else 0)
                    if not np.isscalar(given):
                        weight[..., : len(given)] = tensor(given)
            for scale in (getattr(self, name) for name in ("scale", "scale_changes") if hasattr(self, name)):
                scale.mean.zero_(), scale.std.fill_(1)
            in_sequences = self.config.batch_shape()[1] is not None
            return changed(self, combine(lambda part: part[None], two_steps()) if in_sequences else two_steps())

    data = record(Corridor(), None, 4, seed=0)
    model = SimpleNamespace(spec=data.spec, branch=None) if kind is agents.MARIE else None
    agent = Constant(kind.config_type(width=WIDTH, gamma=0.5, **settings), device="cpu").learn(data, 1, model=model)
    return pytest.approx({name: value for name, value in agent.metrics[0].items() if name != "update"}, abs=1e-4)


def local_values(online, target):
    return {"critics.encoder.head.bias": online, "target.encoder.head.bias": target}


def test_iql():
    # The target's Q is 2 and then 1, and V is 1.25. So the advantages are 0.75 and -0.25, and the targets 1.625 and 2.
    constants = {"actors.head.bias": HALF_ON_FIRST, "value.last.bias": 1.25} | local_values([3, 1, 1], [2, 1, 1])
    assert losses(agents.IQL, constants, beta=LN2) == {
        "value_loss": (0.7 * 0.75**2 + 0.3 * 0.25**2) / 2,
        "critic_loss": (1.375**2 + 1) / 2,
        "actor_loss": WEIGHTED_CLONING,
    }


def test_td3bc():
    # Q is 3 and the target's is 4, so the targets are 3 and 2. Lambda Q is alpha.
    found = losses(agents.TD3BC, {"actors.head.bias": HALF_ON_FIRST, "critic.linear.bias": 3, "target.linear.bias": 4})
    assert found == {"critic_loss": (0 + 1) / 2, "actor_loss": CLONING - 0.25}


def test_omar():
    # The actors are sure of action 1, so both targets are 2. The search finds action 0, to which they give e^-20.
    found = losses(agents.OMAR, {"actors.head.bias": [0, 20, 0]} | local_values([2, 1, 1], [0, 2, 0]), tau=0.25)
    assert found == {"critic_loss": (0 + 1) / 2, "penalty": log(e**2 + 2 * e) - 1.5, "actor_loss": 5 - 0.75}


def test_qmix():
    # The online network picks action 1, which the target values at 2 for each agent. So the targets are 3 and 2.
    constants = {"target_utilities.head.bias": [3, 2, 5], "utilities.head.bias": [0, 1, 0], **SUMMING}
    assert losses(agents.QMIX, constants) == {"critic_loss": (9 + 0) / 2}


def test_bcq():
    # Action 2 is the best, but a sixth as likely as the likeliest. With action 1 in its place, the targets are 3 and 2.
    constants = {"clone.head.bias": [log(6), log(3), 0], **local_values([0, 1, 5], [7, 2, 0]), **SUMMING}
    assert losses(agents.BCQ, constants) == {"critic_loss": (9 + 0) / 2, "clone_loss": -(log(0.6) + log(0.3)) / 2}


def test_icq():
    # The target says 2 and then 1, with the weights 4/3 and 2/3. The returns are 1 + (2/3 + 0.8 * (2 - 1)) / 2, and 2.
    constants = {"actors.head.bias": HALF_ON_FIRST} | local_values([3, 1, 1], [2, 1, 1])
    found = losses(agents.ICQ, constants, temperature=1 / LN2, critic_temperature=1 / LN2)
    assert found == {"critic_loss": ((1 + 1 / 3 + 0.4 - 3) ** 2 + 1) / 2, "actor_loss": WEIGHTED_CLONING}


# V is 1, so the advantages are 0.5 + 0.4 and 1, or -1 and 1 as standard scores. The ratios are 1.5 and 0.75.
PPO_CONSTANTS = {"actors.head.bias": HALF_ON_FIRST, "value.last.bias": 1}
PPO_LOSSES = {"critic_loss": (0.81 + 1) / 2, "actor_loss": (1.5 - 0.75) / 2 - 0.01 * CLONING}


def test_mappo_on_logs():
    assert losses(agents.OfflineMAPPO, PPO_CONSTANTS) == PPO_LOSSES | {"clone_loss": log(3)}


def test_marie_clones_logged_steps_and_improves_on_imagined_ones():
    def with_a_logged_sequence(agent, batch):
        logged = batch._replace(actions=torch.eye(3)[2].expand_as(batch.actions), rewards=7 * batch.rewards)
        return combine(lambda *parts: torch.cat(parts), logged, batch._replace(logged=~batch.logged))

    assert losses(agents.MARIE, PPO_CONSTANTS, with_a_logged_sequence) == PPO_LOSSES | {"clone_loss": 2 * LN2}


# Both returns to go are 2, which is 1 more than expected, and 0.5 more than the goal.
RETURN_CONSTANTS, RETURN_LOSS = {"returns.value.last.bias": 1, "returns.goal.last.bias": 0.5}, 1 + 0.9 * 0.25


def test_madt():
    found = losses(agents.MADT, RETURN_CONSTANTS | {"head.last.bias": HALF_ON_FIRST})
    assert found == {"actor_loss": CLONING, "return_loss": RETURN_LOSS}


def test_madiff():
    # The plans are the changes (1, 2) and (2, 0), and the denoiser always says 0.5.
    found = losses(agents.MADiff, RETURN_CONSTANTS | {"inverse.head.bias": HALF_ON_FIRST, "plans.bias": 0.5})
    assert found == {"plan_loss": (0.25 + 2.25) / 2, "inverse_loss": CLONING, "return_loss": RETURN_LOSS}


def test_odis():
    def in_the_second_stage(agent, batch):
        agent.discovered_at = 0
        return batch

    constants = {"decoder.head.bias": HALF_ON_FIRST, "skill_encoder.head.last.bias": [LN2 / 10, 0, 0]}
    assert losses(agents.ODIS, constants) == {"decoder_loss": CLONING, "divergence": log(3) - CLONING}
    # The logged skill is the first, worth 1, and the best is worth 3, or 2 to the target. So both targets are 2.
    constants |= {"values.utilities.last.bias": [1, 3, 0], "target.utilities.last.bias": [9, 2, 0]}
    found = losses(agents.ODIS, constants, in_the_second_stage)
    assert found == {"critic_loss": (1 + 1) / 2, "penalty": 2, "guess_loss": log(3)}


def test_hissd():
    # V is 1 and the target's is 3, so the errors are 1.5 and 1. They weigh the missed changes 1 and 2 by 8 and 4.
    constants = {"controller.head.bias": HALF_ON_FIRST, "target_mixer.bias.last.bias": 3, "mixer.bias.last.bias": 1}
    found = losses(agents.HiSSD, constants, beta=2 * LN2)
    expected = {"value_loss": 0.9 * (2.25 + 1) / 2, "planner_loss": (8 * 1 + 4 * 4) / 12}
    assert found == expected | {"actor_loss": CLONING, "contrast": 0}


def test_a_task_skill_is_drawn_to_a_teammates_and_from_another_tasks():
    skills, others = tensor([[[1.0, 0], [0.6, 0.8]]]), tensor([[3.0, 0]])
    found = hissd.contrastive_loss(skills, torch.ones(1, 2, dtype=bool), others)
    assert float(found) == pytest.approx((log(1 + e ** (10 - 6)) + log(2)) / 2, rel=1e-5)


def test_omars_search_leaves_a_local_peak():
    def value(points):
        return torch.maximum(1 - (points + 2).abs(), 2 - (points - 1).abs())[..., 0]

    torch.manual_seed(0)
    found = omar.searched(value, torch.full((200, 1), -2.0), lambda points: points, agents.OMARConfig())
    assert (found - 1).abs().median() < 0.1


def test_omars_penalty_counts_a_logged_box_action_among_its_samples():
    found = omar.conservative_penalty(
        torch.zeros(2, 3), tensor([True, True, False]), torch.zeros(2), tensor([False, True])
    )
    assert found.tolist() == pytest.approx([log(2), log(3)])


def test_bcqs_box_actions_lie_part_of_the_way_to_the_thresholds_density():
    offsets = bcq.likely_offsets(tensor([[True, True, False]]), 4, exp(-2))[0]  # two deviations from the mean
    assert offsets.norm(dim=1).tolist() == pytest.approx([0, 0.6, 0.6, 0.6]) and not offsets[:, 2].any()


def test_a_denoising_step_keeps_the_noise_that_a_right_plan_implies():
    plans, noise = tensor([1.0, -2]), tensor([0.5, 3])
    noisy = madiff.noised(plans, noise, tensor(2 / 3))
    assert noisy.tolist() == pytest.approx((plans / 2 + noise * 0.75**0.5).tolist())
    assert madiff.denoised(noisy, plans, 2 / 3, 0.5).tolist() == pytest.approx(((plans + noise) / 2**0.5).tolist())


def test_an_agent_that_has_left_gets_its_teams_value():
    assert own_or_teams(tensor([1.0, 9, 3]), tensor([True, False, True])).tolist() == [1, 2, 3]
