from pathlib import Path

import click

from fedcore.cli.options import PATH
from fedcore.text import printable


@click.command()
@click.argument("run", type=PATH)
@click.option(
    "--witness",
    "witnesses",
    type=PATH,
    multiple=True,
    help="A site's witness.jsonl or folder. Repeat it for each.",
)
@click.option("--certs", type=PATH, help="The authority's certificate, its folder, or a site's own file.")
@click.option("--run-code", is_flag=True, help="Let a replay run the Python files that the job names.")
def audit(run: Path, witnesses: tuple[Path, ...], certs: Path | None, run_code: bool) -> None:
    """Verify the ledger in the folder RUN.

    It checks the chain and its signatures, holds it against the sites' witnesses, and replays the
    aggregation if the updates were kept. The status is 1 if anything does not hold.
    """
    from fedcore.auditing import verdict

    for finding in verdict.audit(run, witnesses, certs, run_code=run_code):
        click.echo(printable(finding))
    click.echo("No fault found.")
