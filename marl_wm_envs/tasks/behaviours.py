"""The bundled policies that make expert, medium and poor datasets."""

from dataclasses import replace
from typing import Any, Literal, get_args

from safetensors.numpy import load_file

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.tasks.bundled import FOLDER, read_json
from marl_wm_envs.tasks.foraging import Board, KnowingThePlace
from marl_wm_envs.tasks.network_policy import NetworkPolicy
from marl_wm_envs.tasks.options import Settings
from marl_wm_envs.tasks.registry import find, scripted_policy

CATALOGUE = "behaviours.json"

Quality = Literal["expert", "medium", "poor"]
QUALITIES: tuple[str, ...] = get_args(Quality)


def _in_sight(settings: Settings) -> Settings:
    """Hiding the food changes nothing else, so such a board has the behaviours of the plain one."""
    return replace(settings, hidden=False) if isinstance(settings, Board) else settings


def catalogue_entry(name: str) -> dict[str, Any]:
    """A task's bundled behaviours, with the returns that they and random play were measured to have."""
    family, settings = find(name)
    if (entry := read_json(CATALOGUE).get(_in_sight(settings).name)) is None:
        remedy = "record its scripted policy with noise, or train MAPPO" if family.expert else "train MAPPO in it"
        raise ConfigError(f"{name} has no bundled behaviours: {remedy}. `marl-wm tasks` shows which tasks have them")
    return entry


def behaviour_policy(name: str, quality: Quality) -> BatchPolicy:
    """The bundled policy of that quality. `record` notes in the dataset's metadata which one it was.

    >>> behaviour_policy("lbf/bottom", "medium").provenance["behaviour"]
    'MAPPO guided by the scripted expert'
    """
    if quality not in QUALITIES:
        raise ConfigError(f"quality must be one of {list(QUALITIES)}, not {quality!r}")
    entry, (family, settings) = catalogue_entry(name), find(name)
    chosen = entry[quality]
    if "file" in chosen:
        policy: BatchPolicy = NetworkPolicy(family.spec(settings), load_file(FOLDER / chosen["file"]))
    else:
        policy = scripted_policy(_in_sight(settings).name, chosen["noise"])
    if isinstance(settings, Board) and settings.hidden:
        policy = KnowingThePlace(settings, policy)
    policy.spec = replace(policy.spec, simulator_version=entry["simulator_version"])
    described = {key: chosen[key] for key in ("behaviour", "noise", "training_steps") if key in chosen}
    policy.provenance = {"quality": quality, **described}
    return policy
