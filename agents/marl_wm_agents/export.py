"""Writes an agent's policy as one ONNX graph, from raw observations to the task's actions."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from marl_wm_agents.agent import Agent
from marl_wm_agents.algorithms.omiga import OMIGA
from marl_wm_agents.networks.distribution import ActionDistribution
from marl_wm_agents.networks.population.heads import SkillMixture
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import PathLike, atomic_path, expanded
from marl_wm_envs.core.onnx_policy import HEADER, VERSION, OnnxPolicy
from marl_wm_envs.nn.settings import own_settings

CHECKED_STEPS = 12
GREEDY = "export agent.policy(greedy=True), or pass --greedy to the command"


@own_settings()
def export_onnx(agent: Agent[Any], path: PathLike) -> None:
    """Write the policy of `agent`, with its scaling and its memory. `OnnxPolicy` plays the file, without torch.

    For one task of a stream, or for the likeliest actions, pass `agent.policy(task, greedy=True)`.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"export_onnx takes an Agent, not a {type(agent).__name__}")
    onnx, _ = require("onnx", "onnx"), require("onnxscript", "onnx")
    step = PolicyStep(agent.policy(greedy=agent.greedy))
    inputs = step.example()
    outputs = ["actions", "next_memory"][: 1 + ("memory" in inputs)]
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(step, kwargs=inputs, output_names=outputs, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise ConfigError(f"torch cannot export {agent.algorithm}.act: {str(error.__cause__)[:300]}") from error
    assert program is not None
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]  # they hold tracebacks, with the paths of this machine
    header = {"version": VERSION, "spec": agent.spec.to_dict(), "greedy": agent.greedy}
    onnx.helper.set_model_props(model, {HEADER: json.dumps(header)})
    with atomic_path(expanded(path)) as scratch:
        scratch.write_bytes(model.SerializeToString())
        _check_acts_alike(OnnxPolicy(scratch, greedy=True), step.agent)


class PolicyStep(nn.Module):
    """One step of one team, on the CPU. Its `noise` is standard normal, and zeros give the likeliest actions."""

    def __init__(self, agent: Agent[Any]) -> None:
        super().__init__()
        agent.device = torch.device("cpu")
        agent._move_to_device()
        self.agent, self.networks, self.codec, spec = agent, agent._networks(), agent.codec, agent.spec
        self.discrete = nn.Buffer(torch.tensor(spec.action_counts)[:, None] > 0)
        self.shape, self.dtype = spec.action_shape, torch.from_numpy(np.zeros(0, spec.action_dtype)).dtype
        self.eval()

    def example(self) -> dict[str, Tensor]:
        """The inputs that this agent needs."""
        spec = self.agent.spec
        seen, masks = np.zeros(spec.observation_bounds.shape[1:], spec.dtype), spec.full_masks
        memory = self.agent.act_with_memory(seen[None], masks[None], None)[1]
        inputs = {"observations": torch.tensor(seen)} | ({"masks": torch.tensor(masks)} if masks.size else {})
        with torch.no_grad():
            choice = self.agent.act(torch.tensor(seen[None]), torch.tensor(masks[None]), None)[0]
        if isinstance(choice, ActionDistribution | SkillMixture):
            skills = choice.prior.shape[2] if isinstance(choice, SkillMixture) else 0
            inputs["noise"] = torch.zeros(spec.n_agents, self.codec.box.shape[1] + skills)
        elif not isinstance(choice, Tensor) and not (isinstance(choice, Distribution) and self.agent.greedy):
            raise ConfigError(f"ONNX cannot draw from a {type(choice).__name__}: {GREEDY}")
        if memory is not None and memory.size:
            inputs |= {"memory": torch.tensor(0 * memory[0]), "first": torch.tensor([True])}
        return inputs

    def forward(
        self,
        observations: Tensor,
        masks: Tensor | None = None,
        noise: Tensor | None = None,
        memory: Tensor | None = None,
        first: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """From `observations` [agents, features], the actions [agents, ...] and the next memory, if there is one."""
        now, stacks_frames = observations[None], isinstance(self.agent, OMIGA)
        masks = torch.zeros(len(observations), 0, dtype=torch.bool) if masks is None else masks
        if memory is not None and first is not None:
            memory = torch.where(first, now if stacks_frames else torch.zeros_like(memory), memory)[None]
        choice, kept = self.agent.act(now, masks[None], memory)
        if stacks_frames and memory is not None:
            kept = torch.cat([now[None], memory], 1)[:, :-1]
        codes, (low, high) = self._drawn(choice, noise)[0], self.codec.limits
        if codes.ndim == 1:
            actions = codes[:, None] + low
        else:
            boxes = (codes * self.codec.std + self.codec.mean)[:, : low.shape[1]]
            actions = torch.where(self.discrete, codes.argmax(1, keepdim=True) + low, boxes)
        actions = actions.maximum(low).minimum(high).reshape(self.shape).to(self.dtype)
        return actions if kept is None else (actions, kept[0])

    def _drawn(self, choice: Any, noise: Tensor | None) -> Tensor:
        """[1, agents, width], or indices [1, agents]."""
        if noise is None:
            return choice.mode if isinstance(choice, Distribution) else choice
        width = self.codec.box.shape[1]
        gumbel = -(-((1 + (noise / 2**0.5).erf()) / 2).clamp(1e-7, 1 - 1e-7).log()).log()
        if isinstance(choice, SkillMixture):
            skills = (choice.prior + gumbel[:, width:]).argmax(2)[..., None, None].expand(-1, -1, 1, 2 * width)
            outputs, log_std = choice.parameters.gather(2, skills)[:, :, 0].chunk(2, 2)
            choice = ActionDistribution(outputs, outputs, log_std, choice.box)
        scores = choice.log_probs + gumbel[:, :width]
        if choice.box is None:
            return scores
        return torch.where(self.codec.box, choice.mean + choice.log_std.exp() * noise[:, :width], scores)


def _check_acts_alike(exported: OnnxPolicy, agent: Agent[Any]) -> None:
    """A trace keeps only the branches that it took, and no state beside the memory."""
    spec, agent.greedy, rng, differing = agent.spec, True, np.random.default_rng(0), 0
    ours = theirs = None
    unit = agent.codec.std.numpy()[:, : max(spec.action_sizes)].reshape(spec.action_shape)
    for _ in range(CHECKED_STEPS):
        seen = rng.normal(size=(1, *spec.observation_bounds.shape[1:])).clip(*spec.observation_bounds)
        expected, theirs = agent.act_with_memory(seen, spec.full_masks[None], theirs)
        found, ours = exported.act_with_memory(seen, spec.full_masks[None], ours)
        differing += not np.allclose(found, expected, 1e-6, 1e-2 * unit)
    if differing > 1:  # rounding may break one tie the other way
        raise ConfigError(
            f"the exported {agent.algorithm} acts otherwise than the agent, so it was not written. "
            f"If its act draws at random, {GREEDY}"
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on torch's own inner parts."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
