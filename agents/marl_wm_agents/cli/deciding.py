"""The commands that say whether a policy is worth using, and that hand it over."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from tyro.conf import Positional

from marl_wm_agents.cli.commands import LoadsAgent
from marl_wm_agents.cli.flags import UsesModels
from marl_wm_agents.cli.job import Summary
from marl_wm_agents.cli.logs import ReadsLogs
from marl_wm_agents.export import export_onnx
from marl_wm_envs import ConfigError, Dataset, TaskSpec, compare
from marl_wm_envs.core.files import expanded
from marl_wm_envs.core.onnx_policy import OnnxPolicy
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.core.registry import Registry
from marl_wm_envs.world_model.comparison.result import FILES

POLICY = "policy.onnx"


@dataclass(kw_only=True)
class Compare(ReadsLogs, UsesModels, LoadsAgent):
    """Say whether each policy is better than what the logs did, and by how much. Needs no simulator."""

    model: Positional[Path]
    """A world model's checkpoint."""
    data: Positional[Path]
    """The logs that it was fitted on."""
    policies: tuple[str, ...] = ()
    """Each is a saved or exported agent, the word random, or module:name for a function or for a class that takes the
    task's spec. NAME= before it names it."""
    agent: Path | None = None
    """A saved agent, which joins the policies under the name agent."""
    keep_refits: Path | None = None
    """A folder for the refits, so that a later comparison on the same model, logs and seed need not fit them."""
    refits: int = 4
    """Models that are fitted on halves of the logs, to measure the model's error."""
    episodes: int = 500
    """The least that each policy plays in each model."""

    writes = FILES

    def read_logs(self) -> list[Dataset]:
        return [self.read(self.data, like=self.load_model(self.model).spec)]

    def compute(self, out: Path) -> Summary:
        if not (texts := [*self.policies, *[f"agent={self.agent}"] * bool(self.agent)]):
            raise ConfigError("name the --policies to compare, such as agent.safetensors or rules:Thermostat")
        model, policies = self.load_model(self.model), dict[str, Policy | None]()
        for text in texts:
            name, source = text.split("=", 1) if "=" in text and not expanded(Path(text)).exists() else (text, text)
            if name in policies:
                raise ConfigError(f"two of the --policies are called {name!r}")
            policies[name] = self._policy(source, model.spec)
        data, sizes = self.read(self.data, like=model.spec), {"refits": self.refits, "episodes": self.episodes}
        result = compare(model, data, policies, seed=self.seed, **sizes, keep_refits=self.keep_refits, progress=True)
        self.begin(out, [data])
        result.save(out)
        Console().print(result)
        return {
            name: value
            for name, value in result.to_dict().items()
            if name in ("task", "ranking", "policies", "warnings")
        }

    def _policy(self, source: str, spec: TaskSpec) -> Policy | None:
        if source == "random":
            return None
        if (path := expanded(Path(source))).exists() or ":" not in source[2:]:  # C: is a drive
            return OnnxPolicy(path) if path.suffix == ".onnx" else self.policy_in(spec, path)
        found = Registry("policy", {}).find(source)
        return found(spec) if isinstance(found, type) else found


@dataclass(kw_only=True)
class Export(LoadsAgent):
    """Write an agent as an ONNX file, which acts without torch."""

    agent: Positional[Path]
    """A saved agent."""
    greedy: bool = False
    """The file takes the likeliest action unless it is told otherwise."""

    writes = (POLICY,)

    def compute(self, out: Path) -> Summary:
        policy = self.load_agent(self.agent).policy(greedy=self.greedy)
        self.begin(out)
        export_onnx(policy, out / POLICY)
        return {"task": policy.spec.name, "method": policy.algorithm.lower()}
