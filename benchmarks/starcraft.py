"""The measures on real StarCraft logs. With no game to ask, the model is held to what is known of the game."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from marl_wm_agents import BC
from marl_wm_envs import Dataset, Slot, VectorWorldModelEnv
from marl_wm_envs.core.policy import BatchPolicy, RandomPolicy
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.tasks.smac_maps import UNAIMED_ACTIONS
from simulated import EVALUATION_SEED, Figures, Run, fit, held_out, real_logs

TASK = "smac/3m"
ENEMY_HEALTH = [12, 15, 18]  # columns of the state
LAST_ACTIONS = slice(21, None)
STOP = 1


class Battles(Run):
    @cached_property
    def data(self) -> Dataset:
        return Dataset.load(real_logs("smac-3m-medium.h5"), TASK)


class Wandering(RandomPolicy):
    """Moves at random and never attacks."""

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return super().act_batch(observations, masks & (np.arange(masks.shape[-1]) < UNAIMED_ACTIONS))


class Advancing(BatchPolicy):
    """Walks east, where the enemy is, and never attacks."""

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        east = 4
        return np.select([masks[..., east], masks[..., STOP]], [east, STOP], 0)


class FocusFire(Advancing):
    """Attacks the last enemy in range, as all its teammates do."""

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        last = masks.shape[-1] - 1 - masks[..., ::-1].argmax(-1)
        return np.where(last >= UNAIMED_ACTIONS, last, super().act_batch(observations, masks))


def won(final_states: np.ndarray) -> np.ndarray:
    """[episodes, features] to [episodes]."""
    return (final_states[:, ENEMY_HEALTH] == 0).all(1)


def policies(run: Run) -> Figures:
    data, spec = run.data, run.data.spec
    clone = BC(seed=run.seed, device="cpu").learn(data)
    players = {
        "clone": (clone, 2000),
        "random": (RandomPolicy(spec), 1000),
        "wandering": (Wandering(spec), 300),
        "advancing": (Advancing(spec), 300),
        "focus_fire": (FocusFire(spec), 300),
    }
    wins = won(data.states[data.first_frames + data.lengths])
    figures = {"logs": {"return": float(data.returns.mean()), "wins": float(wins.mean())}}
    for name, (policy, episodes) in players.items():
        played = run.model.rollout(None, policy, None, episodes, seed=EVALUATION_SEED + run.seed)
        figures[name] = {
            "return": float(played.returns.mean()),
            "highest": float(played.returns.max()),
            "wins": float(won(played.states[np.arange(episodes), played.lengths]).mean()),
        }
    return figures


def with_last_actions(observations: np.ndarray, states: np.ndarray) -> np.ndarray:
    """[rows, agents, features], each followed by that agent's own last action, one-hot."""
    return np.concatenate([observations, states[:, LAST_ACTIONS].reshape(*observations.shape[:2], -1)], -1)


def remembering_clone(run: Run, episodes: int = 2000) -> Figures:
    """The logged agents were recurrent. A clone that cannot recall its own last action changes target at random."""
    data, spec = run.data, run.data.spec
    seen, recalled = (
        with_last_actions(data.observations, data.states),
        [f"did_{k}" for k in range(spec.action_counts[0])],
    )
    slots = {agent: [*own, Slot(agent, "self", recalled)] for agent, own in spec.layout.observations.items()}
    wider = replace(
        spec,
        observation_spaces=dict.fromkeys(spec.agents, unbounded(seen.shape[-1])),
        layout=replace(spec.layout, observations=slots),
    )
    clone = BC(seed=run.seed, device="cpu").learn(replace(data, spec=wider, observations=seen))

    env = VectorWorldModelEnv(run.model, episodes)
    observations, info = env.reset(seed=EVALUATION_SEED + run.seed)
    returns, wins, going = np.zeros(episodes), np.zeros(episodes, bool), np.ones(episodes, bool)
    while going.any():
        acting = np.maximum(info["alive"].sum(1), 1)
        actions = clone.act_batch(with_last_actions(observations, info["state"]), info["action_mask"])
        observations, rewards, _, _, info = env.step(actions)
        returns += going * rewards.sum(1) / acting
        wins |= going & info["episode_over"] & won(info["state"])
        going &= ~info["episode_over"]
    return {"return": float(returns.mean()), "highest": float(returns.max()), "wins": float(wins.mean())}


STAGES = (fit, held_out, policies, remembering_clone)
