"""CQL's updates a second, here and in d3rlpy, on one thread. d3rlpy is handed our own networks, and our batch size.

It has one agent, so the task does too. To install it beside this package:

    pip install --no-deps --target d3 d3rlpy==2.8.1 gym gym_notices structlog colorama dataclasses-json marshmallow \\
        typing_inspect scikit-learn joblib threadpoolctl narwhals tqdm
    PYTHONPATH=d3 python benchmarks/against_d3rlpy.py
"""

from dataclasses import dataclass
from functools import partial

import d3rlpy
import numpy as np
import torch
from d3rlpy.models.encoders import EncoderFactory, VectorEncoderFactory
from torch import Tensor, nn

from marl_wm_agents import CQL, CQLConfig
from marl_wm_agents.networks import Actors, Critic, Scaling
from marl_wm_envs import Dataset
from marl_wm_envs.nn.layers import normalised
from rows import Row, markdown
from speed import Timer, in_turns, learning, timed

CONFIG, ROWS, FEATURES, ACTIONS, UPDATES = CQLConfig(), 10_000, 18, 5, 5


class OurActor(nn.Module):
    """Up to the last layer, which d3rlpy adds."""

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self.encoder = Actors(Scaling(data.spec, data), CONFIG).groups[0].encoder

    def forward(self, observations: Tensor) -> Tensor:
        tokens = normalised(self.encoder(nn.functional.pad(observations, (0, 1), value=1).T))[0]
        return torch.cat([tokens[0], tokens[-1]], -1)


class OurCritic(nn.Module):
    """Likewise, and one of the twins."""

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self.critic = Critic(Scaling(data.spec, data), CONFIG, members=1)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        tokens, _ = self.critic.encode(observations, observations[:, None])
        base, effects = self.critic.effects(tokens, torch.ones(len(actions), 1), actions[None, :, None])
        return torch.cat([sums := base[0, :, 0] + effects[0, 0, :, 0], sums.relu()], -1)


def our_networks(data: Dataset) -> EncoderFactory:
    @dataclass
    class Ours(EncoderFactory):
        def create(self, *_: object) -> nn.Module:
            return OurActor(data)

        def create_with_action(self, *_: object, **__: object) -> nn.Module:
            return OurCritic(data)

        @staticmethod
        def get_type() -> str:
            return "ours"

    return Ours()


def logs(box: bool) -> tuple[Dataset, d3rlpy.dataset.MDPDataset]:
    rng, ends = np.random.default_rng(0), np.arange(ROWS) % 50 == 49
    seen, rewards = rng.normal(size=(ROWS, FEATURES)).astype(np.float32), rng.normal(size=ROWS)
    actions = rng.uniform(-1, 1, (ROWS, ACTIONS)).astype(np.float32) if box else rng.integers(ACTIONS, size=ROWS)
    ours = Dataset.from_arrays(observations=seen[:, None], actions=actions[:, None], rewards=rewards, terminated=ends)
    return ours, d3rlpy.dataset.MDPDataset(seen, actions, rewards, ends)


def their_updates(config: d3rlpy.base.LearnableConfig, data: d3rlpy.dataset.MDPDataset) -> Timer:
    (learner := config.create("cpu:0")).build_with_dataset(data)
    draw = partial(data.sample_transition_batch, CONFIG.batch_size)
    return partial(timed, lambda: [learner.update(draw()) for _ in range(UPDATES)], UPDATES)


def main() -> None:
    torch.set_num_threads(1)
    (boxes, their_boxes), (choices, their_choices) = logs(box=True), logs(box=False)

    def continuous(networks: EncoderFactory) -> Timer:
        # It values three times this many actions, against our ten. Ours tunes neither weight, so it need not either.
        untuned = {"n_action_samples": 3, "alpha_learning_rate": 0.0, "temp_learning_rate": 0.0}
        config = d3rlpy.algos.CQLConfig(actor_encoder_factory=networks, critic_encoder_factory=networks, **untuned)
        return their_updates(config, their_boxes)

    discrete = d3rlpy.algos.DiscreteCQLConfig(encoder_factory=our_networks(choices), n_critics=2)
    ours, equal, plain, ours_discrete, theirs_discrete = in_turns(
        learning(CQL, boxes, UPDATES),
        continuous(our_networks(boxes)),
        continuous(VectorEncoderFactory([128, 128])),
        learning(CQL, choices, UPDATES),
        their_updates(discrete, their_choices),
    )
    rows = [
        Row("Our updates a second, with Box actions", [1 / ours]),
        Row("Over d3rlpy's CQL with the same networks", [equal / ours], 2),
        Row("Over d3rlpy's CQL with its own two layers of 128", [plain / ours]),
        Row("With discrete actions, over its DiscreteCQL, which trains no actor", [theirs_discrete / ours_discrete]),
    ]
    print(markdown(rows, ["0"]))


if __name__ == "__main__":
    main()
