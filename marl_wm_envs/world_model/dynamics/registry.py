"""The one table of kinds of model."""

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.registry import Class, Registry
from marl_wm_envs.world_model.dynamics.base import Dynamics

DYNAMICS = Registry(
    "dynamics",
    {
        "ensemble": "marl_wm_envs.world_model.dynamics.ensemble.model:Ensemble",
        "latent": "marl_wm_envs.world_model.dynamics.latent.model:Latent",
        "marie": "marl_wm_envs.world_model.dynamics.tokens:TokenDynamics",
    },
)


def register_dynamics(kind: Class, name: str | None = None) -> Class:
    """Let `WorldModel.load` open files of this subclass of `Dynamics`, and `fit` take its name. Also a decorator."""
    find_dynamics(kind)
    return DYNAMICS.register(kind, name)


def find_dynamics(given: type | str | None) -> type[Dynamics]:
    """From a class, its name or module:Class. By default the ensemble."""
    kind = DYNAMICS.find(given or "ensemble") if given is None or isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, Dynamics)):
        raise ConfigError(f"dynamics must be a subclass of Dynamics, its name or module:Class, not {given!r}")
    return kind
