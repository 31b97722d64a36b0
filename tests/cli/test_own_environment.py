import json

import gymnasium

from marl_wm_agents.cli import main
from marl_wm_envs import Dataset

MODULE = "import gymnasium\n\ndef make():\n    return gymnasium.make('CartPole-v1')\n"


def test_a_gymnasium_environment_goes_from_a_recording_to_a_score(tmp_path, monkeypatch, unfused):
    (tmp_path / "my_pole.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for command in (
        "record my_pole:make --out logs",
        "train logs/data.h5 --method bc --updates 2 --out agent",
        "record my_pole:make --agent agent/agent.safetensors --episodes 3 --out again",
        "evaluate agent/agent.safetensors --task my_pole:make --episodes 3 --out score",
    ):
        assert not main(command.split())
    data = Dataset.load("logs/data.h5")
    assert data.n_episodes == 200 and data.spec.action_spaces == {"agent_0": gymnasium.spaces.Discrete(2)}
    assert Dataset.load("again/data.h5").n_episodes == 3
    assert json.loads((tmp_path / "score" / "summary.json").read_bytes())["episodes"] == 3
