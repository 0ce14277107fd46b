"""Choosing a subcommand, and reporting its errors in a line."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from lora.errors import brief, briefly
from rollout.cli import check, demo, generate, inspect, status
from sleepwake import SleepError
from weightsync import UpdateError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(message if len(message) < 500 else f"{message[:200]} ... {message[-200:]}")  # after the usage


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="lorasync", description="Diffusion engines for reinforcement learning.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (check, demo, generate, inspect, status):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=name)
    words = list(sys.argv[1:] if argv is None else argv)
    # Only a parser with no subcommands of its own can take prompts on either side of its options.
    chosen = commands.choices.get(words[0]) if words else None
    arguments = chosen.parse_intermixed_args(words[1:]) if chosen else parser.parse_args(words)
    try:
        with briefly():
            return arguments.run(arguments) or 0
    except (ValueError, LookupError, OSError, SleepError, UpdateError) as error:
        print(brief(f"lorasync {arguments.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"lorasync {arguments.command}: interrupted", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
