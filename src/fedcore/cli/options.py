"""Options that several commands share. The job's come from its one definition."""

import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from fedcore.errors import Refused
from fedcore.job import SWITCHES, Job
from fedcore.settings import Repeats, options_from
from fedcore.text import flag

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)

certs_option = click.option(
    "--certs", type=PATH, default=Path("certs"), show_default=True, help="The folder of certificates."
)
out_option = click.option("--out", type=PATH, help="The run's folder.  [default: under runs/]")
secret_option = click.option(
    "--secret", type=PATH, help="In vertical learning: a file that all parties have, and the server has not."
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print each run's summary as a line of JSON."
)


def saved_model_options(command: Command) -> Command:
    """MODEL FILE, and how to open the two."""
    code = click.option(
        "--model", metavar="FILE.py:function", help="Your copy of the model's code, if it is your own."
    )
    model_file = click.argument("model_file", metavar="MODEL", type=PATH)
    return model_file(click.argument("file")(code(reading_options(command))))


def reading_options(command: Command) -> Command:
    sheet = click.option("--sheet", help="The sheet of a workbook, if several have tables.")
    encoding = click.option("--encoding", help="Of a text file, if not UTF-8, UTF-16 or Windows-1252.")
    return encoding(sheet(command))


def job_options(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Each option gives a tuple of the values typed, so that no repeat is silently dropped."""

    def decorate(command: Command) -> Command:
        for name, field in reversed(Job.model_fields.items()):
            if name in without:
                continue
            if name in SWITCHES:
                both = f"{flag(name)}/{flag('no_' + name)}"
                option = click.option(both, name, default=None, callback=_as_tuple, help=field.description)
                command = option(command)
            else:
                text = field.description or ""
                if field.default not in (None, ()) and "[default" not in text:
                    text += f"  [default: {field.default}]"
                kinds = get_args(field.annotation) or (field.annotation,)
                metavar = "N" if int in kinds else "X" if float in kinds else "TEXT"
                command = click.option(flag(name), name, multiple=True, metavar=metavar, help=text)(command)
        return click.argument("job_file", metavar="[JOB.toml]", type=PATH, required=False)(command)

    return decorate


def _as_tuple(_: click.Context, __: click.Parameter, switch: bool | None) -> tuple[bool, ...]:
    return () if switch is None else (switch,)


def given_values(job_file: Path | None, flags: Mapping[str, tuple[str, ...]]) -> dict[str, list[Any]]:
    """The values of each option that was set. Flags override the file."""
    return options_from(job_file, {key: list(typed) for key, typed in flags.items() if typed})


def one_job(job_file: Path | None, flags: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    values = given_values(job_file, flags)
    Repeats.take_from(values)
    if repeated := [name for name, given in values.items() if len(given) > 1]:
        command = click.get_current_context().info_name
        raise Refused(f"{command} runs one job, so give {flag(repeated[0])} once. simulate compares several.")
    return {name: given[0] for name, given in values.items()}


def program() -> str:
    return click.get_current_context().find_root().info_name or "fedcore"


@contextmanager
def offering_fix(settings: Mapping[str, Any]) -> Iterator[None]:
    """Follow a refusal of `settings` with the command that would work, if it knows one."""
    try:
        yield
    except Refused as error:
        if not error.fix:
            raise
        raise Refused(f"{error} This would work:\n      {_command_with(settings, error.fix)}") from None


def _command_with(settings: Mapping[str, Any], fix: Mapping[str, object]) -> str:
    context = click.get_current_context()
    words = [program(), *context.command_path.removeprefix(program()).split()]
    for parameter in context.command.params:
        name = parameter.name or ""
        typed = context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        given = context.params.get(name) if typed else ()
        values = list(given) if isinstance(given, tuple) else [given]
        if name in fix:
            values = [value for value in values if value not in (settings.get(name), str(fix[name]))] + [
                fix[name]
            ]
        for value in values:
            if isinstance(parameter, click.Argument):
                words.append(str(value))
            elif isinstance(value, bool):
                words.append((parameter.opts if value else parameter.secondary_opts)[0])
            else:
                words += [parameter.opts[0], str(value)]
    return shlex.join(words)
