"""The `pacfno` command. A command's module is imported only when it runs."""

import argparse
import sys
from importlib.metadata import version
from pkgutil import resolve_name

from pacfno import COMMANDS, START_UP


def run(command: str, argv: list[str]) -> None:
    """As a process's main program."""
    resolve_name(START_UP)()
    resolve_name(COMMANDS[command].module).main(argv)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="pacfno",
        description="Train image classifiers that stay accurate on small, noisy and weather-beaten pictures.",
        epilog="`pacfno COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"pacfno {version('pacfno')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    run(parser.parse_args(sys.argv[1:2] or ["--help"]).command, sys.argv[2:])
