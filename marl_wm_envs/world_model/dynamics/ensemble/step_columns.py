"""Everything about a step as one vector of columns, from which each predictor picks its inputs."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.entities import aimed_entities, state_entities
from marl_wm_envs.world_model.frames import FrameFormat, ModelState


class StepColumns(nn.Module):
    """The attributes hold column numbers. The columns known before the step come first.

    An aimed action is split into what it is (`aims_at_kind`), and whom it hits (`aimed_at`, and the pairs of
    `aims`), so that what is learned about one target holds for all.
    """

    aim_counter: Tensor

    def __init__(self, format: FrameFormat, history: int) -> None:
        super().__init__()
        self.format, spec = format, format.spec
        self.entities = state_entities(spec)
        self.aims = {
            (index, action): target
            for index, agent in enumerate(spec.agents)
            for action, target in aimed_entities(spec, agent, self.entities).items()
        }
        kinds = list(dict.fromkeys(self.entities[target].kind for target in self.aims.values()))
        n_agents, n_entities, width = spec.n_agents, len(self.entities), format.encode_actions.width

        self.size = 0
        self.frames = self._block(history, format.size)  # the present, then the change over each earlier step
        self.actions = self._block(history, n_agents, width)
        counts = self._block(history, n_agents * len(kinds) + n_entities)
        self.aims_at_kind = counts[:, :-n_entities].reshape(history, n_agents, len(kinds))
        self.aimed_at = counts[:, -n_entities:]
        self.lately_aimed_at = self._block(n_entities)
        self.alive = self._block(n_agents)
        self.last_step = int(self._block(1)[0])
        self.known_before = self.size
        self.after, self.change = self._block(2, format.size)

        counter = torch.zeros(counts.shape[1], n_agents, width, dtype=format.encode_actions.dtype)
        for (agent, action), target in self.aims.items():
            counter[agent * len(kinds) + kinds.index(self.entities[target].kind), agent, action] = 1
            counter[target - n_entities, agent, action] = 1
        self.register_buffer("aim_counter", counter.flatten(1), persistent=False)

    def _block(self, *shape: int) -> np.ndarray:
        block = self.size + np.arange(np.prod(shape)).reshape(shape)
        self.size += block.size
        return block

    def shown(self, agents: Tensor) -> Tensor:
        """[frame columns, batch]: false for the observations and masks of all but `agents` [batch, agents]."""
        return self.format.shown(agents).T

    def initial(self, frame: Tensor) -> Tensor:
        """The memory [batch, history - 1, columns + agents * width]: earlier frames and the actions that followed them.

        The latest comes first, and an episode's first frame stands in for those before it.
        """
        return nn.functional.pad(frame, (0, self.actions[0].size))[:, None].repeat(1, len(self.frames) - 1, 1)

    def remembered(self, state: ModelState, actions: Tensor) -> Tensor:
        """The memory after encoded `actions` [batch, agents, width]."""
        return self._moments(state, actions)[:, :-1]

    def _moments(self, state: ModelState, actions: Tensor) -> Tensor:
        return torch.cat([torch.cat([state.frame, actions.flatten(1)], 1)[:, None], state.memory], 1)

    def before(self, state: ModelState, actions: Tensor) -> Tensor:
        """[columns known before, batch], from encoded `actions` [batch, agents, width]."""
        moments = self._moments(state, actions).permute(1, 2, 0)
        frames, codes = moments[:, : self.format.size] * self.shown(state.alive), moments[:, self.format.size :]
        counts = self.aim_counter @ codes
        last_step = state.steps == self.format.spec.horizon - 1
        blocks = [frames[0], frames[:-1] - frames[1:], codes, counts, counts[:, -len(self.entities) :].sum(0)]
        return torch.cat([*(block.flatten(0, -2) for block in blocks), state.alive.T, last_step[None]])

    def whole(self, before: Tensor, after: Tensor) -> Tensor:
        """[columns, batch], from the result of `before` and the next frame [frame columns, batch]."""
        return torch.cat([before, after, after - before[: len(after)]])

    def rounding(self, slack: np.ndarray) -> np.ndarray:
        """[columns]: a change is rounded as coarsely as the frame's column itself, by `slack` [frame columns]."""
        rounding = np.zeros(self.size)
        rounding[self.frames[1:]] = rounding[self.change] = slack
        return rounding

    def action_inputs(self, entity: int) -> dict[Hashable, int]:
        """What an entity's token reads of the actions that it took, and of those that were aimed at it."""
        inputs: dict[Hashable, int] = {}
        for lag in range(len(self.frames)):
            inputs["aimed at", lag] = self.aimed_at[lag, entity]
            if entity < len(self.alive):
                for action in range(self.format.encode_actions.sizes[entity]):
                    if (entity, action) not in self.aims:
                        inputs["action", action, lag] = self.actions[lag, entity, action]
                inputs |= {("aims", kind, lag): c for kind, c in enumerate(self.aims_at_kind[lag, entity])}
        return inputs

    def aim_sums(self) -> list[dict[int, float]]:
        """For each ordered pair of entities, the columns of the actions that the first aims at the second."""
        n_entities = len(self.entities)
        sums: list[dict[int, float]] = [{} for _ in range(n_entities**2 if self.aims else 0)]
        for (agent, action), target in self.aims.items():
            sums[agent * n_entities + target][self.actions[0, agent, action]] = 1.0
        return sums
