"""Newer logs: noticing that they have drifted, and learning from them."""

import numpy as np
import pytest
import torch

import tanks
from fitted import logs, model
from marl_wm_envs import DataError, WorldModel, report


def level_error(fitted, data):
    return max(row["model"] for row in report(fitted, data).measures["features"] if "level" in row["name"])


def test_the_report_names_columns_and_sets_them_beside_plain_forecasts():
    found = report(*tanks.fitted())
    rows = {row["name"]: row for row in found.measures["features"]}
    assert list(rows) == ["east's level", "east's rain", "west's level"] and not found.warnings
    assert rows["east's level"]["model"] < 1.2 * rows["east's level"]["linear"] < rows["east's level"]["no_change"]


def test_a_wetter_season_is_flagged_until_the_model_is_updated():
    old, wet = tanks.fitted()[0], tanks.logs(60, seed=5, wetter=0.3)
    assert "drift" not in dict(report(old, tanks.logs(60, seed=5)).warnings)
    assert "rain" in dict(report(old, wet).warnings)["drift"]
    before = {name: tensor.clone() for name, tensor in old.dynamics.state_dict().items()}
    new = old.update(wet)
    assert "drift" not in dict(report(new, wet).warnings)
    spread = new.rollout(wet.at(0, 0), tanks.above(99, new.spec), 1, 400).observations[:, 1, :, 0].std(0)
    assert spread == pytest.approx([0.05, 0.05], abs=0.025)  # the plant's own noise
    torch.testing.assert_close(old.dynamics.state_dict(), before, equal_nan=True, rtol=0, atol=0)


def test_an_update_learns_a_weaker_pump(tmp_path):
    old, later = tanks.fitted()[0], tanks.logs(40, seed=7, flow=0.6)
    old.update(tanks.logs(100, seed=6, flow=0.6)).save(tmp_path / "new.safetensors")
    assert "dynamics" in dict(report(old, later).warnings)
    assert level_error(WorldModel.load(tmp_path / "new.safetensors"), later) < 0.4 * level_error(old, later)


def test_a_few_newer_episodes_lose_nothing(tmp_path):
    (old, data), later = tanks.fitted(), tanks.logs(40, seed=7)
    old.update(tanks.logs(12, seed=6)).save(tmp_path / "new.safetensors")
    new = WorldModel.load(tmp_path / "new.safetensors")
    assert level_error(new, later) < 1.2 * level_error(old, later)
    assert report(new, data).measures["data"]["held_out_episodes"] == 20  # it still knows what it has seen


def test_the_transformers_go_on_too(unfused):
    old = model("corridor")
    new = old.update(logs("corridor", 30))
    np.testing.assert_allclose(*(m.rollout(None, None, None, 500).returns.mean() for m in (old, new)), atol=0.1)
    with pytest.raises(DataError):
        old.update(logs("drift", 30))
