"""Past a stated limit comes a refusal, before any work."""

from dataclasses import replace

import numpy as np
import pytest

from fitted import barely_fitted
from marl_wm_envs import Dataset, Layout, MarlWmError, Slot, WorldModel, WorldModelEnv, make, record
from toys import Drift


def arrays(steps=2, agents=1, features=1, **options):
    zeros = {"observations": (steps, agents, features), "actions": (steps, agents), "rewards": steps}
    return Dataset.from_arrays(**{name: np.zeros(shape) for name, shape in zeros.items()}, **options)


def crowd(entities):
    return Layout({"a": [Slot(str(index), "thing", "x") for index in range(entities)]})


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda n: arrays(agents=n), 128),
        (lambda n: arrays(features=n), 4096),
        (lambda n: arrays(steps=n + 1, horizon=n), 100_000),
        (lambda n: replace(make("cn/2").task_spec, horizon=n), 100_000),
        (lambda n: record(Drift(), episodes=1, max_steps=n), 100_000),
        (lambda n: WorldModelEnv(barely_fitted("drift"), horizon=n), 100_000),
        (crowd, 256),
    ],
    ids=["agents", "features", "logged steps", "horizon", "recorded steps", "imagined steps", "entities"],
)
def test_the_limit_passes_and_one_more_is_refused(build, limit):
    build(limit)
    with pytest.raises(MarlWmError, match=f"{limit}|{limit:,}"):
        build(limit + 1)


def test_a_rollout_past_the_limit_is_refused():
    with pytest.raises(MarlWmError, match="100,000"):
        barely_fitted("drift").rollout(None, None, 10**9)


def test_a_checkpoint_larger_than_the_memory_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.safetensors").open("wb") as file:
        file.truncate(2**42)  # sparse
    with pytest.raises(MarlWmError, match="4,096.0 GiB"):  # noqa: RUF043
        WorldModel.load(path)
