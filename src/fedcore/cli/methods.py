import inspect
from typing import Any

import click

from fedcore.cli.wording import table
from fedcore.pieces import Slot, parameters
from fedcore.presets import METHODS
from fedcore.text import flag


@click.command()
def methods() -> None:
    """List every method and piece, with its parameters' defaults and its paper."""
    from fedcore.aggregation import AGGREGATORS, FRONTS, MODULATIONS, SERVER_STEPS, STALENESS
    from fedcore.attacks import ATTACKS
    from fedcore.compression import CODECS, SPLITS
    from fedcore.data import DATASETS, PARTITIONS
    from fedcore.models import MODELS
    from fedcore.privacy import PROMISES
    from fedcore.selection import SELECTORS
    from fedcore.sim.devices import AVAILABILITIES, BANDWIDTHS, SPEEDS
    from fedcore.training import LOCAL_RULES
    from fedcore.vertical.methods import VERTICAL

    presets = [
        [name, " ".join(flag(k) if v is True else f"{flag(k)} {v}" for k, v in preset.items())]
        for name, preset in METHODS.items()
    ]
    _section("method", presets)
    slots: list[Slot[Any]] = [
        AGGREGATORS,
        FRONTS,
        SERVER_STEPS,
        STALENESS,
        MODULATIONS,
        SELECTORS,
        LOCAL_RULES,
        CODECS,
        SPLITS,
        PROMISES,
        VERTICAL,
    ]
    for slot in [*slots, MODELS, DATASETS, PARTITIONS, SPEEDS, BANDWIDTHS, AVAILABILITIES, ATTACKS]:
        rows = []
        for name, source in sorted(slot.pieces.items()):
            settings = ",".join(
                f"{key}={'X' if p.default is p.empty else str(p.default).lower()}"
                for key, p in parameters(source, slot.inputs).items()
                if p.default is not None
            )
            summary = (inspect.getdoc(source) or "").partition("\n\n")[0].replace("\n", " ")
            rows.append([f"{name}:{settings}" if settings else name, summary])
        _section(slot.option + " STEP+RULE" * (slot is FRONTS), rows)


def _section(option: str, rows: list[list[str]]) -> None:
    click.echo(f"{flag(option)}\n{table([['', *row] for row in rows], left=3)}\n")
