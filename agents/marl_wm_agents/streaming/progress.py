"""How far a run along a stream has come, in its folder."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from marl_wm_agents.streaming.learners import offered
from marl_wm_agents.streaming.result import StreamResult
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.files import read_json, write_text
from marl_wm_envs.runs.run import CHECKPOINTS, differences

FOLDER = f"{CHECKPOINTS}/stream"


def forget_stream(out: Path) -> None:
    shutil.rmtree(out / FOLDER, ignore_errors=True)


class Progress:
    """Holds `result`, with the scores of an earlier attempt as far as the learner can be brought back to them.

    A learner that takes `run` resumes by itself. One with `save` and `restore` goes back to its last finished task.
    Any other starts again.
    """

    def __init__(self, out: Path | None, fresh: StreamResult, learner: Any, sources: dict[str, Any]) -> None:
        self.result, self.learner, self.finished = fresh, learner, 0
        self.folder, self.settings = out and out / FOLDER, asdict(fresh) | sources
        self._resumes_itself = bool(offered(learner.learn, run=None))
        self._restores = not self._resumes_itself and hasattr(learner, "save") and hasattr(learner, "restore")
        if self.folder is None or not (self.folder / "progress.json").exists():
            return
        earlier = read_json(self.folder / "progress.json")
        if changed := differences(earlier["settings"], self.settings):
            raise ConfigError(f"{out} holds another run: {'; '.join(changed[:3])}. Choose another folder")
        scores, imagined, finished = earlier["scores"], earlier["imagined_scores"], earlier["finished"]
        if self._resumes_itself:
            self.result = replace(fresh, scores=scores, imagined_scores=imagined)
        elif self._restores and finished:
            learner.restore(self._learner_path(finished))
            self.result = replace(
                fresh, scores=scores[: finished * fresh.evaluations], imagined_scores=imagined[:finished]
            )
            self.finished = finished

    def save(self) -> None:
        if self.folder is not None:
            tables = {"scores": self.result.scores, "imagined_scores": self.result.imagined_scores}
            text = json.dumps({"settings": self.settings, "finished": self.finished, **tables})
            write_text(self.folder / "progress.json", text + "\n")

    def finish_task(self) -> None:
        """Each boundary has a file of its own, so that a kill while one is written leaves the last whole."""
        self.finished += 1
        if self.folder is not None and self._restores:
            self.learner.save(self._learner_path(self.finished))
        self.save()

    def _learner_path(self, finished: int) -> Path:
        assert self.folder is not None
        return self.folder / f"learner-{finished}"
