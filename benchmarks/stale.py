"""Which commits made the figures in results/, and how much of the library has changed since."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent


def git(*arguments: str) -> list[str]:
    return subprocess.run(
        ["git", *arguments], cwd=HERE.parent, capture_output=True, text=True, check=True
    ).stdout.split()


def commits_in(figures: object) -> Iterator[str]:
    if isinstance(figures, dict):
        if figures.get("commit"):
            yield figures["commit"]
        for part in figures.values():
            yield from commits_in(part)


def changed_since(commit: str) -> str:
    try:
        changed = git("diff", "--name-only", commit.removesuffix("-dirty"), "--", "marl_wm_envs", "agents")
    except subprocess.CalledProcessError:
        return "not in this history: STALE"
    return f"{len(changed)}: STALE" if changed else "none"


def main() -> None:
    """A file whose figures name no commit counts as made by the last one that changed it."""
    print("| File | Commit | Source files changed since |\n|---|---|---|")
    for path in sorted((HERE / "results").glob("*.json")):
        commits = set(commits_in(json.loads(path.read_text(encoding="utf-8"))))
        for commit in sorted(commits) or git("log", "-1", "--format=%h", "--", str(path)):
            print(f"| {path.name} | {commit} | {changed_since(commit)} |")


if __name__ == "__main__":
    main()
