"""Lets `evaluate` and `record` stand in for a learner, which they otherwise take care not to be."""

from contextvars import Context

from pettingzoo.utils import BaseParallelWrapper


class AsLearner(BaseParallelWrapper):
    """Whoever plays through this is paid the bonus, and feeds the gate."""

    def reset(self, seed=None, options=None):
        return Context().run(self.env.reset, seed, options)

    def step(self, actions):
        return Context().run(self.env.step, actions)
