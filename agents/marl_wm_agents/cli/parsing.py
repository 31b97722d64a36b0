"""From the command line to a command, and from an error to a message."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tyro

from marl_wm_agents.cli.commands import Evaluate, Fit, Record, Report, Tasks
from marl_wm_agents.cli.deciding import Compare, Export
from marl_wm_agents.cli.demo import Demo
from marl_wm_agents.cli.flags import unchecked, with_tables
from marl_wm_agents.cli.messages import explain
from marl_wm_agents.cli.settings import blank, read_toml, with_settings
from marl_wm_agents.cli.stream import Stream
from marl_wm_agents.cli.sweep.command import Sweep
from marl_wm_agents.cli.train import Train
from marl_wm_envs import ConfigError
from marl_wm_envs.core.files import expanded
from marl_wm_envs.world_model.dynamics.registry import find_dynamics

KINDS = (Demo, Tasks, Record, Fit, Report, Train, Compare, Export, Evaluate, Stream, Sweep)
COMMANDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in KINDS}
STYLE = (tyro.conf.FlagCreatePairsOff, tyro.conf.AvoidSubcommands, tyro.conf.DisallowNone)
CLASSES = ("method", "methods", "streams", "dynamics")  # the flags that decide which classes a command runs
INTERRUPTED = 130  # as shells report Ctrl-C


def parse(arguments: list[str]) -> Any:
    """The command line wins over a config file, and that over a preset."""
    if not arguments or (kind := COMMANDS.get(arguments[0], Tasks)) is Tasks:
        return tyro.extras.subcommand_cli_from_dict(
            COMMANDS, prog="marl-wm", description="World models from multi-agent logs.", args=arguments, config=STYLE
        )
    ahead = _read_ahead(arguments)
    path = expanded(Path(ahead["config"][0])) if ahead.get("config") else None
    settings, asked = read_toml(path) if path else {}, {name: ahead[name] for name in CLASSES if ahead.get(name)}
    given: dict[str, Any]
    if kind is Sweep:
        given = {"methods" if name == "method" else name: words for name, words in asked.items()}
    else:
        given = {name: words[0] for name, words in asked.items()}
    given |= {"dynamics": asked["dynamics"][0]} if "dynamics" in asked else {}
    named = {flag.partition(".")[0] for flag in ahead if "." in flag}
    try:
        kind = with_tables(kind, settings | given, named, shown=bool(asked.keys() & {"method", "methods"}))
    except ConfigError as error:
        raise (error if asked or not path else ConfigError(f"{path}: {error}")) from None

    def over(defaults: Any) -> Any:
        filled = with_settings(defaults, settings, path)
        return tyro.cli(kind, prog=f"marl-wm {arguments[0]}", args=arguments[1:], default=filled, config=STYLE)

    command = over(blank(kind))
    if getattr(command, "preset", "default") != "default":
        if not hasattr(config_type := find_dynamics(command.dynamics).config_type, "preset"):
            raise ConfigError(f"--preset does not apply to --dynamics {command.dynamics}, whose config has none")
        return over(replace(blank(kind), model=unchecked(config_type)(**asdict(config_type.preset(command.preset)))))
    return command


def _read_ahead(arguments: list[str]) -> dict[str, list[str]]:
    """The words after each flag. A config file, a method and a kind of model decide which other flags there are."""
    found, words = dict[str, list[str]](), list[str]()
    for argument in arguments:
        if argument.startswith("--"):
            flag, *words = argument[2:].split("=", 1)
            found[flag] = words
        else:
            words.append(argument)
    return found


def main(arguments: Sequence[str] | None = None) -> int:
    def in_thread(failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's thread hands a failure to write on to this one, which reports it."""
        if not isinstance(failure.exc_value, OSError):
            usual(failure)

    usual, threading.excepthook = threading.excepthook, in_thread
    try:
        parse(sys.argv[1:] if arguments is None else list(arguments)).run()
    except Exception as error:
        if (line := explain(error)) is None:
            raise
        print(f"marl-wm: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        threading.excepthook = usual
    return 0
