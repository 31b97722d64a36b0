"""What a checkpoint of a training loop is made of."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.nn.generators import generators

State = dict[str, Any]
"""Tensors, and values that JSON can hold."""


class Part(Protocol):
    """Whatever a loop changes as it goes."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


class Attributes:
    """Some attributes of an object as a Part: arrays that keep their shape, NumPy generators, or plain values."""

    def __init__(self, owner: object, *names: str) -> None:
        self.owner, self.names = owner, names

    def state_dict(self) -> State:
        values = {name: self._shared(name) for name in self.names}
        return {n: v.bit_generator.state if isinstance(v, np.random.Generator) else v for n, v in values.items()}

    def load_state_dict(self, state: State) -> None:
        for name in self.names:
            if isinstance(present := self._shared(name), Tensor):
                present.copy_(state[name])
            elif isinstance(present, np.random.Generator):
                present.bit_generator.state = state[name]
            else:
                setattr(self.owner, name, state[name])

    def _shared(self, name: str) -> Any:
        value = getattr(self.owner, name)
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


class RandomStreams:
    """This thread's generators. After a move to another kind of device, its stream starts from the seed."""

    def __init__(self, device: torch.device) -> None:
        self.generators = generators(device)

    def state_dict(self) -> State:
        return {kind: generator.get_state() for kind, generator in self.generators.items()}

    def load_state_dict(self, state: State) -> None:
        for kind in self.generators.keys() & state.keys():
            self.generators[kind].set_state(state[kind])
