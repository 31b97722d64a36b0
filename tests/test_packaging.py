"""What a wheel holds and asks for. benchmarks/installing.py goes on to install one."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ROOT / "marl_wm_envs", ROOT / "agents" / "marl_wm_agents"


def test_a_wheel_holds_every_file_and_asks_for_no_heavy_simulator(tmp_path):
    for folder in ("marl_wm_envs", "agents"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))).decode()
    sources = {path.relative_to(top.parent) for top in PACKAGES for path in top.rglob("*.*") if path.suffix != ".pyc"}
    assert held == {path.as_posix() for path in sources}
    assert {"marl_wm_envs/py.typed", "marl_wm_agents/py.typed", "marl_wm_envs/tasks/assets/behaviours.json"} <= held
    core = [line for line in metadata.splitlines() if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert core and not [line for line in core if any(name in line for name in ("mujoco", "robotics", "jax", "ray"))]


def test_a_command_starts_without_the_libraries_that_only_some_need():
    script = "import sys, marl_wm_agents.cli; print({'matplotlib', 'scipy.stats', 'scipy.special'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
