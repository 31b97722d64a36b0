"""Plays an exported agent without torch."""

import json

import numpy as np

from marl_wm_envs.core.arrays import checked_batch
from marl_wm_envs.core.errors import FileFormatError
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import PathLike, check_version, existing_file, expanded
from marl_wm_envs.core.policy import BatchPolicy, Memory
from marl_wm_envs.core.spec import TaskSpec

HEADER, VERSION = "marl-wm-envs policy", 1


class OnnxPolicy(BatchPolicy):
    """A file from `export_onnx`, as a policy. It remembers the episode until `reset` is called.

    Args:
        path: The file.
        greedy: Whether it takes the likeliest action, or draws one. By default as the agent did when it was exported.
    """

    def __init__(self, path: PathLike, greedy: bool | None = None) -> None:
        runtime, content = require("onnxruntime", "onnx"), existing_file(expanded(path)).read_bytes()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # one step of a team is too small to share out
        try:
            self._session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            header = json.loads(self._session.get_modelmeta().custom_metadata_map[HEADER])
        except Exception as error:  # onnxruntime's errors have no narrower base
            raise FileFormatError(f"{path} is damaged, or was not written by export_onnx") from error
        check_version(path, header["version"], VERSION)
        super().__init__(TaskSpec.from_dict(header["spec"]))
        self.greedy = header["greedy"] if greedy is None else greedy
        self._inputs = {given.name: given for given in self._session.get_inputs()}

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.act_with_memory(observations, masks, None)[0]

    def act_with_memory(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        observations, masks = checked_batch(self.spec, observations, masks)
        actions, kept = np.zeros((len(masks), *self.spec.action_shape), self.spec.action_dtype), []
        for row in range(len(masks)):
            given = {"observations": observations[row], "masks": masks[row], "first": np.array([memory is None])}
            if noise := self._inputs.get("noise"):
                given["noise"] = self.rng.standard_normal(noise.shape, np.float32) * (not self.greedy)
            if own := self._inputs.get("memory"):
                blank = np.zeros(own.shape, float if "double" in own.type else np.float32)
                given["memory"] = blank if memory is None else memory[row]
            actions[row], *later = self._session.run(None, {name: given[name] for name in self._inputs})
            kept += later
        return actions, np.stack(kept) if kept else None
