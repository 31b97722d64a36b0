"""Finds an agent's state among its attributes, so that a subclass need not list it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.training.state import Stateful, has_state, restored, state_of, weights_within

BOOKKEEPING = {"config", "seed", "device", "greedy", "updates_done", "metrics", "rng", "_memory", "_acting"}


class SavedAttributes:
    algorithm: ClassVar[str]
    device: torch.device
    metrics: list[dict[str, Any]]
    _temporary: set[str]  # the attributes that last for one call to `learn`
    _built: frozenset[str]  # those in which `build` left a module or an optimiser
    _acting: Callable[..., Any] | None

    @contextmanager
    def temporary_attributes(self) -> Iterator[None]:
        """The attributes that the block adds last until the end of this call to `learn`."""
        known = {name for name, value in vars(self).items() if value is not None}
        unset = vars(self).keys() - known
        try:
            yield
        finally:
            self._temporary = self._temporary | (vars(self).keys() - known - unset) | (unset & self._holders())
        self._move_to_device()

    def _state(self, temporary: bool = False) -> dict[str, Any]:
        skipped = BOOKKEEPING if temporary else BOOKKEEPING | self._temporary
        return {name: value for name, value in vars(self).items() if name not in skipped and has_state(value)}

    def _networks(self, temporary: bool = False) -> nn.Module:
        return nn.ModuleList(leaf for leaf in tree_leaves(self._state(temporary)) if isinstance(leaf, nn.Module))

    def _holders(self) -> set[str]:
        """The attributes that hold a module, an optimiser or the like."""
        return {name for name, part in self._state().items() if any(isinstance(p, Stateful) for p in tree_leaves(part))}

    def _check_all_is_saved(self) -> None:
        saved = self._state()
        if late := self._holders() - self._built:
            raise ConfigError(f"{self.algorithm} first makes self.{min(late)} as it learns, so it could not be loaded")
        known = {id(leaf) for leaf in (*self._networks().parameters(), *tree_leaves(saved))}
        for name in vars(self).keys() - saved.keys() - self._temporary - BOOKKEEPING:
            if any(id(weight) not in known for weight in weights_within(getattr(self, name))):
                raise ConfigError(
                    f"self.{name} of {self.algorithm} holds weights that would not be saved: keep them in a module, "
                    "a list or a dict with nothing else in it, or give the object state_dict and load_state_dict"
                )

    def _move_to_device(self) -> None:
        self._networks(temporary=True).to(self.device)
        for leaf in tree_leaves(self._state(temporary=True)):
            if isinstance(leaf, Tensor):
                leaf.data = leaf.data.to(self.device)

    def _without_training(self) -> Self:
        """A shallow copy with neither the metrics nor what lasts for one call to `learn`."""
        view = copy(self)
        view.__dict__ = {name: value for name, value in vars(self).items() if name not in self._temporary}
        for name, value in vars(view).items():
            if isinstance(value, Tensor) and not value.is_leaf:  # which cannot be copied
                vars(view)[name] = value.detach()
        view.metrics, view._temporary, view._acting = [], set(), None
        return view


class AgentState:
    """All of an agent's attributes that can change as it learns, whenever it made them."""

    def __init__(self, agent: SavedAttributes, kept: nn.Module | None = None) -> None:
        self.agent, self.kept = agent, kept

    def state_dict(self) -> dict[str, Any]:
        """Without the networks that a loop has `kept` itself."""
        kept = set(map(id, self.kept.children())) if self.kept else set()
        return {name: state_of(value) for name, value in self.agent._state(True).items() if id(value) not in kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            setattr(self.agent, name, restored(getattr(self.agent, name, None), part))
