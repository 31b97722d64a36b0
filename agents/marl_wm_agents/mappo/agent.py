"""Multi-agent PPO (Yu et al., 2022), which makes datasets as in SOLAR's appendix B."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.acting import TeamPolicy, checked_batch
from marl_wm_agents.agent import KIND
from marl_wm_agents.checks import check_same_task
from marl_wm_agents.config import MAPPOConfig
from marl_wm_agents.journals import EarlyStop, agent_journal
from marl_wm_agents.mappo.arena import Playground, open_arena
from marl_wm_agents.mappo.identity import identity
from marl_wm_agents.mappo.networks import Networks
from marl_wm_agents.mappo.training import Training, check_round_fits
from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.nn import checkpoint
from marl_wm_envs.nn.devices import Device, own_streams, pick_device, seeded
from marl_wm_envs.runs.journal import all_finite
from marl_wm_envs.runs.parts import Attributes, Part
from marl_wm_envs.runs.run import Run, opened
from marl_wm_envs.tasks.network_policy import NetworkPolicy


class MAPPO(TeamPolicy):
    """Learns by playing, in a real task or in a world model. One actor serves all agents; the critic reads the state.

    >>> MAPPO(MAPPOConfig(episodes=2, rollout_steps=8), seed=0).learn("cn/2", steps=32)
    MAPPO(cn/2: 32 steps)
    """

    algorithm = "MAPPO"

    def __init__(self, config: MAPPOConfig | None = None, *, seed: int = 0, device: Device = None) -> None:
        if config is not None and not isinstance(config, MAPPOConfig):
            raise ConfigError(f"MAPPO takes a MAPPOConfig, not a {type(config).__name__}")
        check_counts(0, seed=seed)
        self.config, self.seed, self.device = config or MAPPOConfig(), int(seed), pick_device(device)
        self.steps_done = 0
        self.metrics: list[dict[str, float | None]] = []
        """For each round: `step`, the losses, and the mean raw `return` of the episodes that finished, if any."""
        self._acting: NetworkPolicy | None = None
        self.reset(self.seed)

    @property
    def spec(self) -> TaskSpec:  # type: ignore[override]
        return self._team.spec

    @property
    def provenance(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {"behaviour": self.algorithm, "training_steps": self.steps_done}

    @property
    def _team(self) -> NetworkPolicy:
        if self._acting is None:
            raise ConfigError("this MAPPO agent has not learned yet: call learn(env) first")
        return self._acting

    @property
    def _stage(self) -> str:
        """The name of the next call to `learn` in a run's folder."""
        return f"{self.algorithm}-from-{self.steps_done}" if self.steps_done else self.algorithm

    def learn(
        self,
        env: Playground,
        steps: int | None = None,
        *,
        teacher: BatchPolicy | None = None,
        after_round: Callable[[Self], object] | None = None,
        progress: bool = False,
        run: Run | PathLike | None = None,
    ) -> Self:
        """Play at least `steps` steps, by default the config's. A later call goes on from the present weights.

        Args:
            env: A task's name, a ParallelEnv (which is copied), a function that makes one, or a world model.
            steps: Counted over all episodes, and rounded up to whole rounds.
            teacher: A policy with `act_batch`. The actor is also drawn to its choices, less and less.
            after_round: Called with the agent, to evaluate or save it. Learning stops once it returns a true value.
            progress: Shows a bar.
            run: A folder for metrics and checkpoints, from which the same call resumes.
        """
        steps = self.config.steps if steps is None else steps
        check_counts(steps=steps)
        if teacher is not None and not isinstance(teacher, BatchPolicy):
            raise ConfigError(f"teacher must be a scripted policy or an agent, not a {type(teacher).__name__}")
        seeds = np.random.SeedSequence([self.seed, self.steps_done]).generate_state(3).tolist()
        arena = open_arena(env, self.config.episodes, seeds[0], self.config.gamma)
        with closing(arena), opened(run) as folder, seeded(seeds[0], self.device), torch.enable_grad():
            check_round_fits(self.config, arena)
            if teacher is not None:
                check_same_task(teacher.spec, "the teacher", arena.spec, "the environment")
            settings: dict[str, Any] = {"steps": steps}
            if folder is not None:
                with own_streams(self.device):
                    settings["played"] = identity(folder, self._stage, arena, teacher)
            if teacher is not None:
                teacher.reset(seeds[1])
            if self._acting is None:
                self._adopt(arena.spec, Networks(arena.spec, self.config.width).to(self.device))
            check_same_task(arena.spec, "the environment", self.spec, "this agent")

            training, before = Training(self.config, self._networks, arena, teacher, seeds[2]), self.steps_done
            per_round = self.config.rollout_steps * len(arena.now.alive)
            rounds = math.ceil(steps / per_round)
            stop = EarlyStop(folder, after_round)
            parts: dict[str, Part] = {"stop": stop, "agent": Attributes(self, "steps_done", "metrics")}
            parts |= training.parts
            journal = agent_journal(self, folder, before, settings, rounds, parts)
            self._adopt(self.spec, self._networks)
            for done in journal.turns({"step": before}, "Training MAPPO", progress):
                played, returns = training.play(self._team)
                losses = training.improve(played, 1 - done / rounds)
                self._adopt(self.spec, self._networks)
                self.steps_done += per_round
                mean = float(np.mean(returns)) if returns else None
                self.metrics.append({"step": self.steps_done, "return": mean, **losses})
                # Before the checkpoint, so that a resumed run never passes a round at which it had stopped.
                stops = all_finite(self._networks.parameters()) and after_round is not None and after_round(self)
                stop.has_stopped = bool(stops)
                journal.record(rounds if stops else done + 1, self.metrics[-1])
                if stops:
                    break
        return self

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        self._team.rng = self.rng
        return self._team.act_batch(*checked_batch(self.spec, observations, masks))

    def policy(self, task: int | None = None, *, greedy: bool = False) -> NetworkPolicy:
        """A copy of the actor in NumPy, which later learning leaves alone. `greedy` takes the likeliest action."""
        policy = NetworkPolicy(self.spec, self._team.arrays, greedy)
        policy.provenance = self.provenance
        policy.reset(self.seed)
        return policy

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `load_agent` reads."""
        header = {"algorithm": self.algorithm, "config": asdict(self.config), "spec": self.spec.to_dict()}
        progress = {"seed": self.seed, "steps_done": self.steps_done, "metrics": self.metrics}
        checkpoint.write(path, KIND, header | progress, self._networks.state_dict())

    @classmethod
    def _restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor], device: Device) -> Self:
        agent = cls(MAPPOConfig(**header["config"]), seed=header["seed"], device=device)
        agent.steps_done, agent.metrics = header["steps_done"], header["metrics"]
        spec = TaskSpec.from_dict(header["spec"])
        networks = Networks(spec, agent.config.width)
        networks.load_state_dict(networks.upgraded(spec, tensors))
        agent._adopt(spec, networks)
        return agent

    def _adopt(self, spec: TaskSpec, networks: Networks) -> None:
        self._networks, self._acting = networks, NetworkPolicy(spec, networks.actor_arrays())

    def __repr__(self) -> str:
        return f"MAPPO({self.spec.name}: {self.steps_done} steps)" if self._acting else "MAPPO(not learned yet)"
