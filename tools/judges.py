"""Measures a policy's return in a task."""

import jax
import numpy as np

from marl_wm_envs import make
from marl_wm_envs.core.arrays import pack_observations, unpack_actions
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.tasks.smax_engine import engine_of

# By the start of a task's name. There are more where the figure lies near its bar.
EPISODES = {"grid-cn/2": 3000, "smax/zerg": 1000, "lbf": 500, "grid-cn": 500, "cn": 200, "smax": 300, "mamujoco": 20}
SIDE_BY_SIDE = 50

Figures = dict[str, float]


def episodes_for(task: str) -> int:
    return next(count for start, count in EPISODES.items() if task.startswith(start))


def figures(returns: np.ndarray, **others: float) -> Figures:
    found = {"return": returns.mean(), "standard_error": returns.std(ddof=1) / len(returns) ** 0.5, **others}
    return {name: round(float(value), 4) for name, value in found.items()} | {"episodes": len(returns)}


class Scorer:
    """Plays episodes side by side, so that a policy acts on batches."""

    def __init__(self, task: str) -> None:
        self.episodes = episodes_for(task)
        self.envs = [make(task) for _ in range(min(self.episodes, SIDE_BY_SIDE))]
        self.spec = self.envs[0].task_spec

    def __call__(self, policy: BatchPolicy, seed: int, share: float = 1) -> Figures:
        rng, spec = np.random.default_rng(seed), self.spec
        policy.reset(seed)
        waiting, running, finished = round(share * self.episodes), {}, []
        while waiting or running:
            for index in [index for index in range(len(self.envs)) if index not in running][:waiting]:
                running[index], waiting = (*self.envs[index].reset(seed=int(rng.integers(2**31))), []), waiting - 1
            packed = zip(*(pack_observations(spec, seen, infos) for seen, infos, _ in running.values()), strict=True)
            for index, joint in zip(list(running), policy.act_batch(*map(np.array, packed)), strict=True):
                env, steps = self.envs[index], running.pop(index)[2]
                actions = unpack_actions(spec, joint, [agent in env.agents for agent in spec.agents])
                seen, rewards, _, _, infos = env.step(actions)
                steps.append((next(iter(rewards.values())), env.facts.get("velocity", 0)))
                if env.agents:
                    running[index] = seen, infos, steps
                else:
                    finished.append((*np.sum(steps, 0), len(steps)))
        returns, progress, lengths = np.transpose(finished)
        return figures(returns, **({"velocity": progress.sum() / lengths.sum()} if "velocity" in env.facts else {}))


class BattleJudge:
    """Steps SMAX's battles as one batch in JAX, which is several times as fast as one after another."""

    def __init__(self, task: str) -> None:
        env, self.episodes, self.sparse = make(task), episodes_for(task), task.endswith("-sparse")
        self.spec, engine = env.task_spec, engine_of(task.removeprefix("smax/").removesuffix("-sparse"))
        self.reset, self.step = jax.jit(jax.vmap(engine.reset)), jax.jit(jax.vmap(engine.step))

    def __call__(self, policy: BatchPolicy, seed: int, share: float = 1) -> Figures:
        policy.reset(seed)
        batches = jax.random.split(
            jax.random.PRNGKey(seed), (round(share * self.episodes / SIDE_BY_SIDE), SIDE_BY_SIDE)
        )
        returns, wins = np.concatenate([self._play(policy, keys) for keys in batches], 1)
        return figures(wins if self.sparse else returns, wins=wins.mean())

    def _play(self, policy: BatchPolicy, keys: jax.Array) -> tuple[np.ndarray, np.ndarray]:
        """Each battle's return, and whether it was won."""
        (carry, view), n = self.reset(keys), self.spec.n_agents
        returns, wins, going = np.zeros(len(keys)), np.zeros(len(keys)), np.ones(len(keys), bool)
        for _ in range(self.spec.horizon):
            actions = np.zeros((len(keys), n), np.int32)
            actions[going] = policy.act_batch(np.asarray(view.observations)[going], np.asarray(view.masks)[going])
            carry, view = self.step(carry, actions)
            ours, theirs = (side.any(1) for side in np.split(np.asarray(view.alive), [n], 1))
            returns, wins = returns + going * np.asarray(view.reward), wins + (going & ours & ~theirs)
            if not (going := going & ours & theirs).any():
                break
        return returns, wins
