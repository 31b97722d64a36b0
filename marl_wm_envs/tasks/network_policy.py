"""A team that shares one small network, in NumPy. The bundled behaviours are such teams."""

from collections.abc import Mapping
from itertools import count

import numpy as np

from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec

INPUT_LIMIT = 10.0


def action_units(spec: TaskSpec) -> np.ndarray:
    """Middles and half-widths [2, agents, widest action]. A network's -1 and 1 are a bounded Box's ends."""
    bounded = np.isfinite(spec.action_bounds).all(0)
    low, high = np.where(bounded, spec.action_bounds, np.array([-1, 1])[:, None, None])
    return np.array([high / 2 + low / 2, np.maximum(high / 2 - low / 2, 1e-12)])


class NetworkPolicy(BatchPolicy):
    """Each agent samples from a ReLU network of its observation and of which agent it is.

    `arrays` has `mean` and `scale` [features], `weight_<k>` and `bias_<k>` for each layer, and `log_std`
    [agents, width]. The first layer's bias is [agents, units].
    """

    def __init__(self, spec: TaskSpec, arrays: Mapping[str, np.ndarray], greedy: bool = False) -> None:
        super().__init__(spec)
        self.arrays = {name: np.array(array, np.float32) for name, array in arrays.items()}
        self.greedy, self._layers = greedy, next(k for k in count() if f"weight_{k}" not in arrays)
        self._discrete = np.array(spec.action_counts)[:, None] > 0
        self._units = action_units(spec)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.decode(self.sample(observations, masks))

    def sample(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """[batch, agents, width]: one-hot for a discrete agent, and unclipped in the network's units for a Box."""
        arrays = self.arrays
        outputs = np.clip((observations - arrays["mean"]) * arrays["scale"], -INPUT_LIMIT, INPUT_LIMIT)
        outputs = outputs.astype(np.float32, copy=False)
        for layer in range(self._layers):
            rows = (np.maximum(outputs, 0) if layer else outputs).reshape(-1, outputs.shape[-1])
            outputs = (rows @ arrays[f"weight_{layer}"]).reshape(*outputs.shape[:2], -1) + arrays[f"bias_{layer}"]
        noise = not self.greedy
        if not self._discrete.all():
            boxes = outputs + noise * np.exp(arrays["log_std"]) * self.rng.normal(size=outputs.shape)
            if not self._discrete.any():
                return boxes
        scores = outputs[..., : masks.shape[-1]] + noise * self.rng.gumbel(size=masks.shape)
        chosen = np.where(masks, scores, -np.inf).argmax(-1)[..., None] == np.arange(outputs.shape[-1])
        return chosen.astype(np.float32) if self._discrete.all() else np.where(self._discrete, chosen, boxes)

    def decode(self, samples: np.ndarray) -> np.ndarray:
        """What `sample` gave, as joint actions within their spaces."""
        spec, (middles, halves), (low, high) = self.spec, self._units, self.spec.action_bounds
        boxes = middles + halves * samples[..., : low.shape[1]]
        actions = np.where(self._discrete, samples.argmax(-1)[..., None] + low, boxes).clip(low, high)
        return actions.reshape(len(samples), *spec.action_shape).astype(spec.action_dtype)
