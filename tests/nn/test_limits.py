"""What cannot fit in memory or on the disk gives one error that names it, and costs no earlier work."""

import errno
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from fitted import ENVS, barely_fitted, logs, tiny
from folders import contents
from marl_wm_agents import BC, COMAD, CQL, MAPPO, BCConfig, COMADConfig, CQLConfig, MAPPOConfig, load_agent
from marl_wm_envs import OutOfMemoryError, VectorWorldModelEnv, WorldModel, evaluate, record
from marl_wm_envs.core import memory
from marl_wm_envs.core.files import write_together
from marl_wm_envs.training import checkpoint

pytestmark = pytest.mark.usefixtures("unfused")
TASK, SMALL = "navigation", {"width": 8, "batch_size": 8, "updates": 1}


def fit(data, **sizes):
    return WorldModel.fit(data, tiny(**SMALL | sizes))


def mappo(env, **sizes):
    return MAPPO(MAPPOConfig(**{"episodes": 2, "rollout_steps": 2} | sizes)).learn(env, 1)


# The system would grant most of these allocations, and then kill the process.
TOO_LARGE = {
    "samples=1000000": lambda data, model: model.rollout(None, None, 20, 10**6),
    "horizon=100000": lambda data, model: model.rollout(None, None, 10**5),
    "horizon=None": lambda data, model: model.rollout(None, None, None, 10**6),
    "episodes=1000000": lambda data, model: model.branch(data, None, episodes=10**6),
    "num_envs=10000000": lambda data, model: VectorWorldModelEnv(model, 10**7),
    "members=100000": lambda data, model: fit(data, members=10**5),
    "layers=1000000": lambda data, model: fit(data, layers=10**6),
    "history=1000000": lambda data, model: fit(data, history=10**6),
    "batch_size=1000000": lambda data, model: fit(data, batch_size=np.int32(10**6)),
    "width=10000": lambda data, model: BC(BCConfig(width=10**4)).learn(data),
    "batch_size=2000000": lambda data, model: COMAD(COMADConfig(batch_size=2 * 10**6)).learn(data),
    "action_samples=10000000": lambda data, model: CQL(CQLConfig(action_samples=10**7)).learn(data),
    "episodes=2000000": lambda data, model: CQL(CQLConfig(**SMALL, rollout_episodes=2 * 10**6)).learn(
        data, model=model
    ),
    "episodes=3000000": lambda data, model: mappo("cn/2", episodes=3 * 10**6),
    "rollout_steps=10000000": lambda data, model: mappo(model, rollout_steps=10**7),
    "width=20000": lambda data, model: mappo(model, width=20_000),
    "episodes=10000000": lambda data, model: evaluate(ENVS[TASK](), lambda *_: {}, 10**7),
    "episodes=20000000": lambda data, model: record(ENVS[TASK](), None, 2 * 10**7),
}


@pytest.fixture
def one_gibibyte(monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 2**30)


@pytest.mark.parametrize("size", TOO_LARGE)
def test_a_size_that_cannot_fit_is_named(size, one_gibibyte):
    with pytest.raises(OutOfMemoryError, match=f"{size}.* there are 1.0 GiB"):
        TOO_LARGE[size](logs(TASK, 30), barely_fitted(TASK))


def test_the_first_copies_tell_whether_all_can_fit(one_gibibyte, monkeypatch):
    made = []
    monkeypatch.setattr(memory, "_resident_bytes", lambda: len(made) * 2**23)
    assert len(memory.many(lambda: made.append(0), "copies", "count", 120)) == 120
    with pytest.raises(OutOfMemoryError, match="count=1000"):
        memory.many(lambda: made.append(0), "copies", "count", 1000)
    assert len(made) < 140


def test_an_allocators_refusal_is_our_error_and_no_fault_of_a_file(tmp_path):
    with pytest.raises(OutOfMemoryError, match="allocate"):
        barely_fitted(TASK).rollout(None, lambda *_: torch.empty(2**60))
    with pytest.raises(OutOfMemoryError, match="allocate"):
        BC(BCConfig(**SMALL)).learn(logs(TASK, 30), after_update=lambda _: np.empty(2**56))
    checkpoint.write(tmp_path / "whole", "kind", {}, {})
    with pytest.raises(OutOfMemoryError), checkpoint.reading(tmp_path / "whole", "kind"):
        torch.empty(2**60)


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


WRITERS = {
    "dataset": lambda: logs(TASK, 30),
    "model": lambda: barely_fitted(TASK),
    "agent": lambda: BC(BCConfig(**SMALL)).learn(logs(TASK, 30)),
    "mappo": lambda: mappo(barely_fitted(TASK)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_full_disk_names_the_file_and_leaves_the_old_one(kind, tmp_path):
    (path := tmp_path / "saved").write_text("old")
    saved = WRITERS[kind]()
    with files_of_at_most(2000), pytest.raises(OSError, match="saved") as raised:
        saved.save(path)
    assert raised.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_files_that_belong_together_are_replaced_together(tmp_path):
    write_together({tmp_path / "short": b"old", tmp_path / "long": b"old"})
    with files_of_at_most(2000), pytest.raises(OSError, match=str(tmp_path.name)):
        write_together({tmp_path / "short": b"new", tmp_path / "long": bytes(3000)})
    assert contents(tmp_path) == {"short": b"old", "long": b"old"}


def test_a_run_goes_on_once_the_disk_has_room(tmp_path):
    def learn(run):
        return BC(BCConfig(**SMALL)).learn(logs(TASK, 30), run=run).metrics

    with files_of_at_most(2000), pytest.raises(OSError, match="safetensors"):
        learn(tmp_path)
    assert learn(tmp_path) == learn(None) == load_agent(tmp_path / "checkpoints/agent.safetensors").metrics
