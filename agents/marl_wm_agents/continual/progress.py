"""How far a run along a stream has come, in its folder."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from marl_wm_agents.continual.identity import learner_identity
from marl_wm_agents.continual.learners import offered
from marl_wm_agents.continual.result import PLOT, StreamResult
from marl_wm_agents.conventions import AGENT, SUMMARY
from marl_wm_envs.core.errors import ConfigError, FileFormatError
from marl_wm_envs.core.files import read_json, write_text
from marl_wm_envs.training.run import CHECKPOINTS, check_same_run, of_an_earlier_release

FOLDER = f"{CHECKPOINTS}/stream"
PROGRESS = f"{FOLDER}/progress.json"
LEARNERS = f"{FOLDER}/learner-"


def check_free(out: Path) -> None:
    """Refuse a folder in which a stream's results would replace another's."""
    taken = [name for name in (SUMMARY, AGENT, PLOT) if (out / name).exists()]
    if SUMMARY in taken and (out / PROGRESS).exists():
        summary = read_json(out / SUMMARY)
        taken = [] if isinstance(summary, dict) and "scores" in summary else [SUMMARY]
    elif (out / PROGRESS).exists():
        taken = []
    if taken:
        raise ConfigError(f"{out} holds the {taken[0]} of another run: choose another folder")


class Progress:
    """Holds `result`, with the scores of an earlier attempt as far as the learner can be brought back to them.

    A learner that takes `run` resumes by itself. One with `save` and `restore` goes back to its last finished task.
    Any other starts again.
    """

    def __init__(self, out: Path | None, fresh: StreamResult, learner: Any, sources: dict[str, Any]) -> None:
        self.result, self.learner, self.finished = fresh, learner, 0
        self.out, self.settings = out, asdict(fresh) | sources
        self._resumes_itself = bool(offered(learner.learn, run=None))
        self._restores = not self._resumes_itself and hasattr(learner, "save") and hasattr(learner, "restore")
        self._given = {} if out is None else learner_identity(learner)
        self._changing: list[str] = []  # what learning changes, which is state and no setting
        self._keeps_record = False  # of a finished run, while it is repeated
        if out is None or not (out / PROGRESS).exists():
            return
        match earlier := read_json(out / PROGRESS):
            case {"settings": dict(), "scores": list(scores), "imagined_scores": list(imagined), "finished": int(done)}:
                if "learner" not in earlier:
                    raise of_an_earlier_release(out)
            case _:
                raise FileFormatError(f"{out / PROGRESS} is damaged")
        check_same_run(out, earlier["settings"], self.settings)
        goes_on = bool(scores if self._resumes_itself else self._restores and done)
        complete = done == len(fresh.tasks)
        if goes_on or complete:
            self._check_same_learner(out, earlier, complete, goes_on)
        if self._resumes_itself:
            self.result = replace(fresh, scores=scores, imagined_scores=imagined)
        elif goes_on:
            learner.restore(self._learner_path(done))
            self.result = replace(fresh, scores=scores[: done * fresh.evaluations], imagined_scores=imagined[:done])
            self.finished = done
        self._keeps_record = complete

    def _check_same_learner(self, out: Path, earlier: dict[str, Any], complete: bool, goes_on: bool) -> None:
        """Weights that no seed fixed differ in every process, so they count only where the result would be reused."""
        old, self._changing = earlier["learner"], earlier["changing"]
        names = (old.keys() | self._given.keys() if complete else self._given.keys()) - set(self._changing)
        if complete and goes_on and self._given == earlier["learned"]:  # the very learner that finished it
            self._given = old
        if complete and goes_on:
            names |= {name for name in self._changing if name.startswith("self.")}
        before, now = ({name: known.get(name) for name in sorted(names)} for known in (old, self._given))
        check_same_run(out, {"learner": before}, {"learner": now})

    def save(self) -> None:
        complete = self.finished == len(self.result.tasks)
        if self.out is None or (self._keeps_record and not complete):
            return
        now = learner_identity(self.learner, () if complete else self._changing)
        self._changing = sorted({*self._changing, *(name for name, _ in now.items() ^ self._given.items())})
        learner = {"learner": self._given, "changing": self._changing, "learned": now}
        tables = {"scores": self.result.scores, "imagined_scores": self.result.imagined_scores}
        text = json.dumps({"settings": self.settings, "finished": self.finished, **learner, **tables})
        write_text(self.out / PROGRESS, text + "\n")

    def finish_task(self) -> None:
        """Each boundary has a file of its own, so that a kill while one is written leaves the last whole."""
        self.finished += 1
        if self.out is not None and self._restores:
            self.learner.save(self._learner_path(self.finished))
        self.save()

    def _learner_path(self, finished: int) -> Path:
        assert self.out is not None
        return self.out / f"{LEARNERS}{finished}"
