"""Installs the last commit as a wheel and from its git URL, each in a new environment elsewhere.

There it runs the demo, and goes from a table to a verdict. Flags are passed on to `marl-wm demo`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UNWANTED = ("mujoco", "jax", "ray")
TORCH = (ROOT / "tested-versions.txt").read_text(encoding="utf-8").split()[0]


def check(requirement: str, folder: Path) -> None:
    def run(program: str, *arguments: str) -> bytes:
        return subprocess.run(
            [folder / "bin" / program, *arguments], cwd=folder, check=True, stdout=subprocess.PIPE
        ).stdout

    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    for wanted in (TORCH, requirement):  # torch goes first, so that nothing else chooses its build
        run("pip", "install", "--quiet", "--no-compile", wanted)
    names = [package["name"].lower() for package in json.loads(run("pip", "list", "--format=json"))]
    if unwanted := [name for name in names if name.startswith(UNWANTED)]:
        raise SystemExit(f"the core install pulled in {unwanted}")
    run("marl-wm", "record", "cn/3", "--quality", "medium", "--episodes", "1")  # needs a bundled network
    run("marl-wm", "demo", "--out", "demo", *sys.argv[1:])
    summary = json.loads((folder / "demo" / "summary.json").read_bytes())
    run("python", shutil.copy(ROOT / "examples" / "table_to_verdict.py", folder), "--out", "verdict")
    policies = json.loads((folder / "verdict" / "comparison.json").read_bytes())["policies"]
    print(f"{requirement}: {len(names)} packages, and the demo's real return is {summary['real_return']:.3f}")
    print(*(f"  {name}: {found['verdict']}" for name, found in policies.items()), sep="\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        url = f"git+{ROOT.as_uri()}"
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, url], check=True)
        check(str(next(Path(scratch).glob("*.whl"))), Path(scratch, "from-wheel"))
        check(url, Path(scratch, "from-git"))


if __name__ == "__main__":
    main()
