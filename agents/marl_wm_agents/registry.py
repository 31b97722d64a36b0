"""The one table of methods, from which the commands and `load_agent` take their classes."""

from typing import Any

from marl_wm_agents.agent import KIND, Agent
from marl_wm_agents.migrations import migrated
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.memory import memory_errors
from marl_wm_envs.core.registry import Class, Registry
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.training import checkpoint
from marl_wm_envs.training.state import unpacked

METHODS = Registry(
    "method",
    {
        "bc": "marl_wm_agents.algorithms.bc:BC",
        "cql": "marl_wm_agents.algorithms.cql:CQL",
        "solar": "marl_wm_agents.algorithms.solar:SOLAR",
        "mappo": "marl_wm_agents.algorithms.mappo:MAPPO",
        "omiga": "marl_wm_agents.algorithms.omiga:OMIGA",
        "comad": "marl_wm_agents.algorithms.comad:COMAD",
        "iql": "marl_wm_agents.algorithms.iql:IQL",
        "td3bc": "marl_wm_agents.algorithms.td3bc:TD3BC",
        "omar": "marl_wm_agents.algorithms.omar:OMAR",
        "qmix": "marl_wm_agents.algorithms.qmix:QMIX",
        "bcq": "marl_wm_agents.algorithms.bcq:BCQ",
        "icq": "marl_wm_agents.algorithms.icq:ICQ",
        "mappo-offline": "marl_wm_agents.algorithms.offline_mappo:OfflineMAPPO",
        "madt": "marl_wm_agents.algorithms.madt:MADT",
        "madiff": "marl_wm_agents.algorithms.madiff:MADiff",
        "marie": "marl_wm_agents.algorithms.marie:MARIE",
        "odis": "marl_wm_agents.algorithms.odis:ODIS",
        "hissd": "marl_wm_agents.algorithms.hissd:HiSSD",
        "scratch": "marl_wm_agents.continual.strategies:FromScratch",
        "finetune": "marl_wm_agents.continual.strategies:FineTuning",
        "multitask": "marl_wm_agents.continual.strategies:MultiTask",
        "rehearsal": "marl_wm_agents.continual.strategies:Rehearsal",
        "ewc": "marl_wm_agents.continual.strategies:EWC",
        "owl": "marl_wm_agents.continual.strategies:OWL",
    },
    aliases={"fromscratch": "scratch", "fs": "scratch", "finetuning": "finetune", "ft": "finetune", "mt": "multitask"},
)


def is_agent(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Agent)


def register_method(kind: Class, name: str | None = None) -> Class:
    """Let `load_agent` open files of this subclass of `Agent`, and the commands take its name. Also a decorator."""
    if not is_agent(kind):
        raise ConfigError(f"register_method takes a subclass of Agent, not {kind!r}")
    return METHODS.register(kind, name)


@own_settings()
@memory_errors()
def load_agent(path: PathLike, device: Device = None, *, method: type | str | None = None) -> Any:
    """The agent that `save` wrote, ready to act or to go on learning. It needs no dataset and no simulator.

    A file never imports code. For an agent of your own, pass its class or module:Class as `method`, or register it
    with `register_method`.
    """
    with checkpoint.reading(path, KIND) as (header, tensors):
        kind = METHODS.for_file(path, header.get("class", f"{__name__}:{header['algorithm']}"), method)
        header, state = (header, unpacked(header["state"], tensors)) if "state" in header else migrated(header, tensors)
        return kind._restore(header, state, device)
