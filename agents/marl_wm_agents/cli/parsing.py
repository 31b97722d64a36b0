"""From the command line to a command, and from an error to a message."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import tyro

from marl_wm_agents.cli.commands import Evaluate, Fit, Record, Report, Tasks, Train
from marl_wm_agents.cli.demo import Demo
from marl_wm_agents.cli.flags import ModelFlags
from marl_wm_envs import MarlWmError, WorldModelConfig

COMMANDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in (Demo, Tasks, Record, Fit, Report, Train, Evaluate)}
FLAGS = (tyro.conf.FlagCreatePairsOff, tyro.conf.AvoidSubcommands, tyro.conf.DisallowNone)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    try:
        command = tyro.extras.subcommand_cli_from_dict(
            COMMANDS, prog="marl-wm", description="World models from multi-agent logs.", args=arguments, config=FLAGS
        )
        if isinstance(command, Fit):  # the preset supplies the defaults that the other flags then change
            preset = Fit(data=command.data, config=ModelFlags(**asdict(WorldModelConfig.preset(command.preset))))
            command = tyro.cli(Fit, args=arguments[1:], default=preset, config=FLAGS)
        command.run()
    except (MarlWmError, OSError) as error:
        print(f"marl-wm: {error}", file=sys.stderr)
        return 1
    return 0
