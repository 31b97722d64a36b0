"""The one table of methods, from which the commands and `load_agent` take their classes."""

from pkgutil import resolve_name
from typing import Any

from marl_wm_agents.agent import KIND, Agent
from marl_wm_agents.migrations import migrated
from marl_wm_envs.core.errors import FileFormatError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.memory import memory_errors
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.training import checkpoint
from marl_wm_envs.training.state import unpacked

METHODS = {
    "bc": "marl_wm_agents.algorithms.bc:BC",
    "cql": "marl_wm_agents.algorithms.cql:CQL",
    "solar": "marl_wm_agents.algorithms.solar:SOLAR",
    "mappo": "marl_wm_agents.mappo.agent:MAPPO",
    "omiga": "marl_wm_agents.continual.omiga:OMIGA",
    "comad": "marl_wm_agents.continual.comad:COMAD",
    "scratch": "marl_wm_agents.continual.strategies:FromScratch",
    "finetune": "marl_wm_agents.continual.strategies:FineTuning",
    "multitask": "marl_wm_agents.continual.strategies:MultiTask",
    "rehearsal": "marl_wm_agents.continual.strategies:Rehearsal",
    "ewc": "marl_wm_agents.continual.strategies:EWC",
    "owl": "marl_wm_agents.continual.strategies:OWL",
}


@own_settings()
@memory_errors()
def load_agent(path: PathLike, device: Device = None, *, method: type[Agent] | None = None) -> Any:
    """The agent that `save` wrote, ready to act or to go on learning. It needs no dataset and no simulator."""
    with checkpoint.reading(path, KIND) as (header, tensors):
        if method is None:
            name = header["algorithm"]
            if not (found := [target for target in METHODS.values() if target.endswith(f":{name}")]):
                raise FileFormatError(f"{path} holds a {name} agent, which this release lacks: upgrade marl-wm-envs")
            method = resolve_name(found[0])
        header, state = (header, unpacked(header["state"], tensors)) if "state" in header else migrated(header, tensors)
        return method._restore(header, state, device)
