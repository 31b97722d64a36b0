"""Rare endings and rewards are learned as rules, which hold in places where the logs never showed them."""

from functools import cache
from itertools import permutations

import numpy as np
import pytest
import torch

from marl_wm_envs import Dataset, Layout, Slot, WorldModel, WorldModelConfig
from marl_wm_envs._accelerate import Fused
from marl_wm_envs._accelerate.fusion import kernels
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions
from marl_wm_envs.world_model.dynamics.ensemble.model import Ensemble
from marl_wm_envs.world_model.dynamics.ensemble.rule_search import cover, find_rules, flags
from marl_wm_envs.world_model.dynamics.ensemble.rules import Condition, Rules
from marl_wm_envs.world_model.dynamics.ensemble.summaries import Summaries
from marl_wm_envs.world_model.model import identity_of

pytestmark = pytest.mark.usefixtures("unfused")

MOVES = 0.05 * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
HUNTERS = [f"agent_{index}" for index in range(3)]
LAYOUT = Layout(
    {name: [Slot(name, "hunter", "x y")] for name in HUNTERS},
    state=[*(Slot(name, "hunter", "x y") for name in HUNTERS), *(Slot(name, "prey", "x y") for name in "ab")],
    position="x y",
)


def gaps(places):
    """[steps, hunters, prey] from [steps, entities, 2]."""
    return np.linalg.norm(places[:, :3, None] - places[:, None, 3:], axis=-1)


def cornered(places):
    return ((gaps(places) < 0.12).sum(1) >= 2).any(1)


def home(places):
    return (places[:, :3, 0] > 0.65).all(1) & (places[:, :3, 1] > 0.3).all(1)


def hunt(event, steps=6000, side=1.0, seed=0, bonus=False, layout=LAYOUT):
    """Episodes of one step in a square. The `event` ends one and pays 1, or adds a `bonus` to a noisy reward."""
    rng = np.random.default_rng(seed)
    before, actions = 0.9 * (1 - side) + side * rng.random((steps, 5, 2)), rng.integers(4, size=(steps, 3))
    after = before + np.pad(MOVES[actions], ((0, 0), (0, 2), (0, 0)))
    happened = event(after)
    return Dataset.from_arrays(
        observations=before[:, :3].astype(np.float32),
        next_observations=after[:, :3].astype(np.float32),
        states=before.reshape(steps, -1).astype(np.float32),
        next_states=after.reshape(steps, -1).astype(np.float32),
        actions=actions,
        rewards=happened + 0.01 * rng.random(steps) * bonus,
        terminated=happened & (not bonus),
        episode_ids=np.arange(steps),
        layout=layout,
    )


def steps_of(data, rows=None):
    dynamics = Ensemble(data.spec, WorldModelConfig())
    rows = np.arange(data.n_transitions) if rows is None else rows
    return dynamics.columns, Transitions.of(data, dynamics, dynamics.columns, rows)


def rules_of(data):
    (columns, steps), (_, held) = (steps_of(data, rows) for rows in np.split(np.arange(data.n_transitions), [-600]))
    return find_rules(columns, steps, held, np.zeros(columns.size), blind=False)


def assert_finds(found, real, share=0.9):
    assert real.sum() > 50 and (found & real).sum() > share * max(real.sum(), found.sum())


@cache
def fitted():
    config = WorldModelConfig(updates=300, members=2, width=16, feedforward=16, pair_width=8, batch_size=32)
    return WorldModel.fit(hunt(cornered), config, dynamics="ensemble", device="cpu")


def test_a_model_ends_and_pays_for_play_that_its_logs_seldom_show():
    crowded = hunt(cornered, 1000, side=0.3, seed=1)
    assert hunt(cornered).rewards.mean() < 0.012 and crowded.rewards.mean() > 0.25
    found = fitted().dynamics.given_next_frame(crowded, np.arange(1000), torch.Generator().manual_seed(0))
    assert_finds(~found.alive.any(1), crowded.rewards[:, 0] > 0)
    assert_finds(found.rewards[0, :, 0] > 0.9, crowded.rewards[:, 0] > 0)


def test_rules_are_saved_with_the_model(tmp_path):
    fitted().save(tmp_path / "model.safetensors")
    loaded = WorldModel.load(tmp_path / "model.safetensors", "cpu")
    first, second = (model.rollout(None, None, 3, 1000).rewards for model in (fitted(), loaded))
    assert first.any() and np.array_equal(first, second) and identity_of(loaded) == identity_of(fitted())


@pytest.mark.parametrize(
    ("event", "options"),
    [
        (cornered, {"bonus": True}),
        (home, {"layout": None}),
        (lambda places: cornered(places) | (places[:, :3, 0] < 0.25).all(1), {}),
    ],
    ids=["a bonus among noisy rewards", "two conditions and no layout", "two causes"],
)
def test_a_rule_holds_on_other_play(event, options):
    other = hunt(event, 2000, side=0.45, seed=1, **options)
    marked = flags(rules_of(hunt(event, **options)), steps_of(other)[1].inputs).any(1)
    assert_finds(marked, other.rewards[:, 0] > 0.5)


def test_an_event_that_needs_luck_too_gets_a_rule_for_its_chance():
    rules = rules_of(hunt(lambda places: cornered(places) & (np.arange(len(places)) % 3 > 0), 10_000))
    other = hunt(cornered, 1000, side=0.3, seed=1)
    assert_finds(flags(rules, steps_of(other)[1].inputs).any(1), other.rewards[:, 0] > 0)


def test_an_event_with_no_cause_gets_no_rule():
    assert rules_of(hunt(lambda places: np.arange(len(places)) % 100 == 0)) is None


def test_a_rule_that_fails_on_the_held_out_steps_is_dropped():
    assert rules_of(hunt(lambda places: np.where(np.arange(6000) < 5400, cornered(places), home(places)))) is None


def test_a_limit_lies_halfway_between_the_events_and_the_rest():
    values = np.array([[1.0, 2.0] * 10 + [4.0, 9.0] * 50])
    summaries, event = Summaries([Condition([7], 1)], values, np.zeros(1)), np.arange(120) < 20
    assert cover(summaries, event) == [[Condition([7], 1, limit=3.0)]]
    assert cover(summaries._replace(values=-values), event) == [[Condition([7], 1, limit=-3.0, negated=True)]]


@cache
def summarised():
    columns, steps = steps_of(hunt(cornered, 200))
    geometry = Geometry.fit(columns.entities, steps.inputs)
    return steps, geometry, Summaries.of(columns, geometry, steps.inputs, np.zeros(columns.size), blind=False)


def halving_rules():
    """For each summary, a limit between two of its values, and the rows within it."""
    _, geometry, (conditions, values, _) = summarised()
    limits = [np.unique(row)[(len(np.unique(row)) - 1) // 2 :][:2].mean() for row in values]
    rules = [[condition._replace(limit=float(limit))] for condition, limit in zip(conditions, limits, strict=True)]
    return Rules(geometry, rules), values <= np.array(limits)[:, None]


def test_each_condition_holds_exactly_where_its_summary_is_within_the_limit():
    rules, within = halving_rules()
    assert np.array_equal(flags(rules, summarised()[0].inputs).T, within)


def test_exclusive_neighbours_are_those_of_the_best_assignment():
    steps, geometry, summaries = summarised()
    apart = gaps(steps.after[:, :10].reshape(-1, 5, 2))
    best = np.min([apart[:, hunters, [0, 1]].max(1) for hunters in permutations(range(3), 2)], 0)
    index = next(i for i, c in enumerate(summaries.conditions) if c.exclusive and c.norm == "euclidean")
    np.testing.assert_allclose(summaries.values[index] * float(geometry.unit), best, rtol=1e-4)


@pytest.mark.skipif(kernels.build(many_rows=True) is None, reason="needs a C compiler")
@pytest.mark.filterwarnings("error:.*more slowly")
def test_rules_can_be_fused(monkeypatch):
    monkeypatch.delenv("MARL_WM_FUSION")
    rules, _ = halving_rules()
    kinds = {(rule[0].norm, rule[0].exclusive): rule[0] for rule in rules.rules}.values()
    rules = Rules(rules.geometry, [[condition] for condition in kinds] + [[c._replace(negated=True) for c in kinds]])
    fused, steps = Fused(lambda rows: rules(rows.T).T), torch.from_numpy(summarised()[0].inputs)
    assert torch.equal(fused(steps), rules(steps.T).T)
    assert fused._filled and all(filled.native.trace.passed for filled in fused._filled.values())


def test_a_feature_that_follows_from_the_actions_does_so_for_an_opening_that_was_never_logged():
    """The state says whether the episode has begun, and whether the last action was 2. Only first actions are 0."""
    actions = np.random.default_rng(0).integers(1, 3, size=(40, 5))
    actions[:, 0] = 0
    after = np.stack([np.ones_like(actions), actions == 2], -1).astype(np.float32)
    before = np.pad(after[:, :-1], ((0, 0), (1, 0), (0, 0)))
    data = Dataset.from_arrays(
        observations=before.reshape(-1, 1, 2),
        next_observations=after.reshape(-1, 1, 2),
        actions=actions.reshape(-1, 1),
        rewards=np.zeros(200),
        episode_ids=np.arange(200) // 5,
    )
    played = WorldModel.fit(data, WorldModelConfig(updates=1), dynamics="ensemble", device="cpu").rollout(None, None, 3)
    assert np.array_equal(played.states[:, 1:, 1], played.actions[..., 0] == 2)
