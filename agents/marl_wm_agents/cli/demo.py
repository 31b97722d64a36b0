"""The main job, end to end."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from marl_wm_agents import SOLAR
from marl_wm_agents.algorithms.solar import FIGURE
from marl_wm_agents.cli.commands import DATA, MODEL, REPORT, describe
from marl_wm_agents.cli.job import Summary, TrainingJob
from marl_wm_agents.conventions import AGENT, UNSEEN_SEEDS
from marl_wm_envs import WorldModel, WorldModelConfig, evaluate, make, record, report, scripted_policy
from marl_wm_envs.core.errors import check_counts

TASK, NOISE = "lbf/6x6-2p-1f-coop", 0.85
EVALUATION_EPISODES = 500
AGENT_UPDATES = 3000  # enough for this task, and with the default a slow machine would take over ten minutes


@dataclass(kw_only=True)
class Demo(TrainingJob):
    """Record poor foraging play, fit a model, train SOLAR with it, and try the result in the real task."""

    episodes: int = 2000
    """Episodes to record."""
    updates: int | None = None
    """Gradient steps of the model and of the agent, in place of their defaults."""

    writes = (DATA, MODEL, AGENT, FIGURE, *REPORT)

    def compute(self, out: Path) -> Summary:
        check_counts(2, episodes=self.episodes)
        config = WorldModelConfig() if self.updates is None else WorldModelConfig(updates=self.updates)
        run = self.run_in(out)
        self.begin(out)
        data = record(make(TASK), scripted_policy(TASK, NOISE), self.episodes, self.seed, progress=True)
        data.save(out / DATA)

        model = WorldModel.fit(data, config, seed=self.seed, device=self.device, progress=True, run=run)
        model.save(out / MODEL)

        agent = SOLAR(seed=self.seed, device=self.device)
        agent.learn(data, self.updates or AGENT_UPDATES, model=model, progress=True, run=run)
        agent.save(out / AGENT)

        trust = report(model, data, agent, episodes=EVALUATION_EPISODES, seed=self.seed)
        trust.save(out)
        Console().print(trust)

        real = evaluate(make(TASK), agent, EVALUATION_EPISODES, UNSEEN_SEEDS + self.seed, progress=True)
        return describe(data) | {
            "imagined_return": trust.measures["policy"]["imagined_return"],
            "real_return": real.mean,
            "warnings": [warning.code for warning in trust.warnings],
        }
