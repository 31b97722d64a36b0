"""From a checkpoint to the agent that wrote it."""

from marl_wm_agents.agent import KIND
from marl_wm_agents.bc import BC
from marl_wm_agents.continual.baselines import EWC, OWL, FineTuning, FromScratch, MultiTask, Rehearsal
from marl_wm_agents.continual.comad import COMAD
from marl_wm_agents.continual.omiga import OMIGA
from marl_wm_agents.cql import CQL
from marl_wm_agents.mappo.agent import MAPPO
from marl_wm_agents.solar.agent import SOLAR
from marl_wm_envs.core.errors import FileFormatError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.memory import memory_errors
from marl_wm_envs.nn import checkpoint
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.nn.settings import own_settings

AnyAgent = BC | CQL | MAPPO | OMIGA
KINDS = (BC, CQL, MAPPO, SOLAR, OMIGA, COMAD, FromScratch, FineTuning, MultiTask, Rehearsal, EWC, OWL)
ALGORITHMS: dict[str, type[AnyAgent]] = {kind.algorithm: kind for kind in KINDS}


@own_settings()
@memory_errors()
def load_agent(path: PathLike, device: Device = None) -> AnyAgent:
    """The agent that `save` wrote, ready to act or to go on learning. It needs no dataset and no simulator."""
    with checkpoint.reading(path, KIND) as (header, tensors):
        if (name := header["algorithm"]) not in ALGORITHMS:
            raise FileFormatError(f"{path} holds a {name} agent, which this release lacks: upgrade marl-wm-envs")
        agent = ALGORITHMS[name]._restore(header, tensors, device)
    agent._networks.to(agent.device)  # outside the block, so that a full GPU is not blamed on the file
    return agent
