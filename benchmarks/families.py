"""The main job on medium data of SMAX and the Ant, and on real logs of grid navigation."""

from marl_wm_envs import Dataset, behaviour_policy, make, record
from simulated import Run, cql, fit, fixed_policies, held_out, real_logs

GRID = "grid-cn/2"


class Medium(Run):
    logged_episodes, fixed_episodes = 2000, 500

    def logs(self) -> Dataset:
        return record(make(self.task), behaviour_policy(self.task, "medium"), self.logged_episodes, self.seed)


class Ant(Medium):
    logged_episodes, fixed_episodes, fixed_steps, learner_episodes = 100, 100, 100, 20


class Grid(Run):
    def logs(self) -> Dataset:
        return Dataset.load(real_logs("grid-cn-2-medium.h5"), GRID)


PLANS = {
    GRID: (Grid, (fit, held_out, cql)),
    "smax/3m": (Medium, (fit, held_out, fixed_policies, cql)),
    "mamujoco/ant-4x2": (Ant, (fit, held_out, fixed_policies, cql)),
}
