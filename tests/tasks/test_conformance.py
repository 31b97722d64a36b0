"""The built-in tasks conform, and the suite that says so can fail."""

from functools import partial

import numpy as np
import pytest

from conformance import check_conformance, shortened
from marl_wm_envs import make, record
from marl_wm_envs.core.arrays import pack_actions, pack_observations, unpack_actions, unpack_observations
from marl_wm_envs.core.env import SpecEnv
from marl_wm_envs.core.rendering import Renderer
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.tasks.robot_models import PARTITIONS
from toys import TOYS, Corridor, Drift, Mixed

LBF = ["lbf/6x6-2p-1f-coop", "lbf/8x8-2p-2f-coop", "lbf/5x5-4p-4f", "lbf/top-right", "lbf/bottom-sight1"]
LBF += ["lbf/right-hidden"]


@pytest.mark.parametrize("name", [*LBF, "cn/2", "cn/3", "cn/4", "cn/5", "grid-cn/2", "grid-cn/5"])
def test_built_in_task_conforms(name):
    check_conformance(partial(make, name))


@pytest.mark.parametrize(
    ("name", "horizon"),
    [
        ("smax/3m", 14),
        ("smax/zerg_2_vs_3-sparse", 8),
        ("mamujoco/ant-4x2-heading90-mass2-friction0.5-gravity1.5", 6),
        ("mamujoco/ant-2x4-contacts", 2),
        *((f"mamujoco/{partition}", 2) for partition in PARTITIONS),
    ],
)
def test_task_of_an_extra_conforms(name, horizon):
    check_conformance(shortened(name, horizon))


class Sound(SpecEnv):
    """A toy, made to keep our promises."""

    def __init__(self, toy, data, render_mode=None):
        super().__init__(data.spec, render_mode)
        self.toy = toy()
        self.renderer = Renderer(data.spec, np.hstack([data.states, data.spec.join(data.observations)]))

    def reset(self, seed=None, options=None):
        self._episode += 1
        return self.show(*self.toy.reset(seed))

    def step(self, actions):
        self._steps_past_the_end(actions)
        observations, *outcomes, infos = self.toy.step(self.checked(actions))
        observations, infos = self.show(observations, infos)
        return observations, *outcomes, infos

    def checked(self, actions):
        spec, where = self.task_spec, f"episode {self._episode}, step {self.toy.steps}"
        alive = np.isin(spec.agents, self.agents)
        return unpack_actions(spec, pack_actions(spec, actions, alive, self.masks, where), alive)

    def show(self, observations, infos):
        self.agents = list(self.toy.agents)
        self.packed, self.masks = pack_observations(self.task_spec, observations, infos)
        return unpack_observations(self.task_spec, self.packed, self.masks, [a in infos for a in self.possible_agents])

    def state(self):
        joined = self.task_spec.state_is_observations
        return self.task_spec.join(self.packed) if joined else flatten(self.state_space, self.toy.state())

    def _draw(self):
        return self.renderer.draw(np.concatenate([self.state(), self.task_spec.join(self.packed)]))


def factory(kind, toy):
    return partial(kind, toy, record(toy(), episodes=20))


@pytest.mark.parametrize("toy", TOYS)
def test_masks_deaths_dicts_and_mixed_spaces_can_conform(toy):
    check_conformance(factory(Sound, toy))


def showing(change):
    """A Sound environment in which `change(env, observations, infos)` edits what is shown."""

    class Changed(Sound):
        def show(self, observations, infos):
            shown = super().show(observations, infos)
            change(self, *shown)
            return shown

    return Changed


def overriding(**methods):
    return type("Broken", (Sound,), methods)


def reuse_array(env, observations, infos):
    buffer = vars(env).setdefault("buffer", np.zeros(2, np.float32))
    buffer[:] = observations["a"]
    observations["a"] = buffer


def time_limit_terminates(env, actions):
    observations, rewards, terminated, truncated, infos = Sound.step(env, actions)
    return observations, rewards, {a: terminated[a] or truncated[a] for a in rewards}, truncated, infos


def remembers_the_last_episode(env, seed=None, options=None):
    return Sound.reset(env, seed and seed + getattr(env.toy, "steps", 0))


def refuses_options(env, seed=None, options=None):
    return Sound.reset(env, seed, **options or {})


def pickles_no_generator(env):
    toy = Drift()
    vars(toy).update(vars(env.toy), rng=np.random.default_rng(99))
    return vars(env) | {"toy": toy}


def ignores_masks(env, actions):
    env.masks[:] = True
    return Sound.checked(env, actions)


def draws_a_number_first(env, actions):
    env.toy.rng.random()
    return Sound.checked(env, actions)


BROKEN = {
    "metadata is incomplete": (Corridor, overriding(metadata=property(lambda _: {}, lambda *_: None))),
    "expected ResetNeededError": (Corridor, overriding(_steps_past_the_end=lambda *_: False)),
    "observation of a does not have its space's dtype": (Drift, showing(lambda e, o, i: o.update(a=np.zeros(2)))),
    "observation of a is outside": (Corridor, showing(lambda e, o, i: o.update(a=o["a"] + 9))),
    "state is outside": (Corridor, overriding(state=lambda env: Sound.state(env) - 1)),
    "info keys of a change": (Drift, showing(lambda e, o, i: e.toy.steps and i["a"].update(extra=1))),
    "is not numeric": (Drift, showing(lambda e, o, i: i["a"].update(note="text"))),
    "mask of a does not have": (Corridor, showing(lambda e, o, i: i["a"].update(action_mask=e.masks[0].copy()))),
    "masks disagree": (Mixed, showing(lambda e, o, i: "walker" in o and o["walker"]["action_mask"].fill(1))),
    "never a truncation": (Drift, overriding(step=time_limit_terminates)),
    "handed out twice": (Drift, showing(reuse_array)),
    "dict or array is handed out": (Drift, showing(lambda e, o, i: i.update(b=i["a"]))),
    "seed does not fix": (Drift, overriding(reset=remembers_the_last_episode)),
    "options are not ignored": (Drift, overriding(reset=refuses_options)),
    "pickled copy loses": (Drift, overriding(__getstate__=pickles_no_generator)),
    "expected ActionError.*missing": (Corridor, overriding(checked=lambda _, actions: actions)),
    "no ActionError.*illegal": (Corridor, overriding(checked=ignores_masks)),
    "refused action changes": (Drift, overriding(checked=draws_a_number_first)),
    "picture is blank": (Drift, overriding(_draw=lambda _: np.zeros((8, 8, 3), np.uint8))),
    "picture never changes": (Drift, overriding(_draw=lambda _: np.arange(12, dtype=np.uint8).reshape(2, 2, 3))),
}


@pytest.mark.parametrize("complaint", BROKEN)
def test_a_broken_environment_fails(complaint):
    toy, kind = BROKEN[complaint]
    with pytest.raises(AssertionError, match=complaint):
        check_conformance(factory(kind, toy))
