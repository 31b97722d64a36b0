"""The process of one trial on this machine. Its one argument is the order."""

import sys

from marl_wm_agents.cli.sweep.trials import FAILED, carry_out

if __name__ == "__main__":
    sys.exit(0 if carry_out(sys.argv[1]) is None else FAILED)
