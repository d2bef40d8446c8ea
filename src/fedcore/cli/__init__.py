"""The `fedcore` command."""

import gc
import importlib
import os
import signal
import sys

import click

from fedcore.errors import FedcoreError
from fedcore.text import printable, suggest

# Each lives in the module of its name, imported only when used: `--help` should not wait for torch.
COMMANDS = {
    "serve": "Coordinate a federation.",
    "join": "Take part as one site.",
    "bench": "Run a server and its sites on this machine, and report.",
    "simulate": "Run the same job on a virtual clock: repeatable, with any number of clients.",
    "predict": "Predict from a raw file, with a saved model.",
    "explain": "SHAP and LIME for a saved model, on a file here.",
    "report": "Write the report of a run, or compare several.",
    "audit": "Verify a run's ledger, against the sites' witnesses.",
    "data": "Download a public set, or split a set into one folder for each client.",
    "certs": "Make, list and revoke identities.",
    "methods": "List every method and piece, with its parameters.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"There is no command '{cmd_name}'. {suggest(cmd_name, COMMANDS)}")
        command: click.Command = getattr(importlib.import_module(f"fedcore.cli.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="fedcore")
def fedcore() -> None:
    """Train one model across sites that cannot pool their data."""


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # By default torch's idle threads spin, and on a machine with other work training is 100 times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Importing torch makes a million objects that never die. By default they are scanned over and over.
    gc.set_threshold(50_000)
    try:
        fedcore(prog_name=os.environ.get("FEDCORE_COMMAND", "fedcore"))
    except FedcoreError as error:
        if os.environ.get("FEDCORE_TRACEBACK"):
            raise
        click.echo("\n".join(map(printable, f"fedcore: {error}".split("\n    "))), err=True)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # and once more at exit
