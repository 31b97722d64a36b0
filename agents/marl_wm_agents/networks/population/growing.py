"""Modules that gain parts as tasks come, and that a checkpoint alone fills."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import EnsembleLinear


def key_of(*meaning: object) -> str:
    """A name that torch accepts, for names that users chose."""
    return hashlib.blake2b(repr(meaning).encode(), digest_size=6).hexdigest()


def _names_under(prefix: str, tensors: Mapping[str, Tensor]) -> list[str]:
    return [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]


class KeyedLinear(nn.ModuleDict):
    """One affine map for each key, made when that key is first used."""

    def __init__(self, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, key: str, x: Tensor, outputs: int) -> Tensor:
        """[1, ..., inputs] to [1, ..., outputs]."""
        if key not in self:
            self[key] = EnsembleLinear(1, x.shape[-1], outputs, self.gain).to(x.device)
        return self[key](x)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **more: Any) -> None:
        for key in sorted({name.partition(".")[0] for name in _names_under(prefix, state_dict)} - set(self)):
            self[key] = EnsembleLinear(*state_dict[f"{prefix}{key}.weight"].shape)
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)


class TensorStore(nn.Module):
    """Named tensors that are saved with the networks. They stay on the host."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[str, Tensor] = {}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination |= {prefix + name: tensor for name, tensor in self.tensors.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **more: Any) -> None:
        self.tensors = {name: state_dict[prefix + name].clone() for name in _names_under(prefix, state_dict)}

    def put(self, name: str, value: Any) -> None:
        self.tensors[name] = torch.as_tensor(value).detach().cpu().clone()
