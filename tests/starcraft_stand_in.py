"""The interface of the smac and smacv2 packages, with their traps, around a toy battle."""

import random
from types import SimpleNamespace

import numpy as np

SHAPES = {  # agents, enemies, observation, state, limit
    "3m": (3, 3, 30, 48, 60),
    "10gen_protoss": (5, 5, 92, 130, 200),
}


class StarCraft2Env:
    """An attack takes 15 of an enemy's health. Walking south, action 3, costs an ally a twelfth of its own."""

    reward_death_value, reward_win = 10, 200
    launched = []  # noqa: RUF012
    installed = True

    def __init__(self, map_name, seed=None, reward_sparse=False, reward_scale=True, continuing_episode=False, **rest):
        self.n_agents, self.n_enemies, self.obs_size, self.state_size, self.limit = SHAPES[map_name]
        self.sparse, self.scaled, self.continuing, self.rest = reward_sparse, reward_scale, continuing_episode, rest
        self._episode_count, self.max_reward = 0, self.n_enemies * self.reward_death_value + self.reward_win
        self.crash_next, self.closed = False, False

    def reset(self, team=None):
        team = team or [45] * self.n_enemies
        if self._episode_count == 0:
            if not self.installed:
                raise FileNotFoundError("StarCraftII/Versions")
            self.launched.append(self)
            self.max_reward += sum(team)
        self.enemies = {i: SimpleNamespace(health=hp, health_max=hp - 5, shield_max=5) for i, hp in enumerate(team)}
        self.allies, self.steps = np.full(self.n_agents, 12), 0

    def step(self, actions):
        assert all(mask[action] for mask, action in zip(self.get_avail_actions(), actions, strict=True))
        if self.crash_next:
            self.crash_next = False
            return 0, True, {}
        reward, self.steps = 0, self.steps + 1
        self.allies -= np.array(actions) == 3
        for enemy in (self.enemies[action - 6] for action in actions if action >= 6):
            damage = min(15, enemy.health)
            enemy.health -= damage
            reward += damage + self.reward_death_value * (damage > 0 and enemy.health == 0)
        dead = sum(enemy.health == 0 for enemy in self.enemies.values())
        won, lost = dead == self.n_enemies, not self.allies.any()
        info = {"battle_won": won, "dead_allies": (self.allies == 0).sum(), "dead_enemies": dead}
        reward = int(won) - int(lost) if self.sparse else reward + self.reward_win * won
        if (timed_out := not (won or lost) and self.steps >= self.limit) and self.continuing:
            info["episode_limit"] = True
        self._episode_count += won or lost or timed_out
        return reward * (20 / self.max_reward if self.scaled else 1), won or lost or timed_out, info

    def get_avail_actions(self):
        """Agents attack one at a time, and only in an episode's first 40 steps."""
        masks = []
        for index, health in enumerate(self.allies):
            armed = health > 0 and index == self.steps % self.n_agents and self.steps < 40
            masks.append([health == 0, *[health > 0] * 5, *(armed and e.health > 0 for e in self.enemies.values())])
        return np.array(masks, int).tolist()

    def get_state(self):
        return np.resize([*self.allies / 24, *(e.health / 200 for e in self.enemies.values())], self.state_size)

    def get_obs(self):
        return [
            np.resize(self.get_state(), self.obs_size) * (health > 0) * random.choice([1, 2]) for health in self.allies
        ]

    def get_env_info(self):
        sizes = {"n_agents": self.n_agents, "n_actions": 6 + self.n_enemies, "episode_limit": self.limit}
        return sizes | {"obs_shape": self.obs_size, "state_shape": self.state_size}

    def seed(self):
        """Only tells the constructor's."""

    def close(self):
        self.closed = True


class Distribution:
    def __init__(self, inner=None):
        self.rng, self.inner = np.random.default_rng(), inner

    def generate(self):
        return self.rng.choice([15, 30], 5) + (self.inner.generate() if self.inner else 0)


class StarCraftCapabilityEnvWrapper:
    def __init__(self, **arguments):
        arguments["capability_config"]["team_gen"]["env_key"] = "team_gen"
        self.env_key_to_distribution_map = {"team_gen": Distribution(Distribution())}
        self.env = StarCraft2Env(**arguments)

    def reset(self):
        team = self.env_key_to_distribution_map["team_gen"].generate().tolist()
        random.shuffle(team)
        self.env.reset(team)

    def __getattr__(self, name):
        return getattr(self.env, name)
