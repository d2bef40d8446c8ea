"""What each party's columns contribute to a vertical model."""

from fedcore.report import canvas
from fedcore.report.canvas import BLUE, ORANGE, Picture
from fedcore.report.page import Section, Table
from fedcore.report.record import Record
from fedcore.results import SCORE_NAMES, describe_parties
from fedcore.text import listing


def parties_section(run: Record) -> Section:
    if not (parties := run.summary.get("per_client")):
        return Section("Parties", [], [])
    figure, (axes,) = canvas.panels(height=0.9 + 0.3 * len(parties))
    colours = [ORANGE if own["holds_labels"] else BLUE for own in parties.values()]
    axes.barh(
        range(len(parties)), [own["contribution"] for own in parties.values()], color=colours, height=0.65
    )
    canvas.name_rows(axes, [party + " (labels)" * own["holds_labels"] for party, own in parties.items()])
    axes.set_xlabel(f"test {SCORE_NAMES[run.score]} added")
    axes.grid(axis="x")
    caption = (
        "Shapley values: what a party adds on average, over all orders in which the parties could join the "
        "trained model. Together they make the gain over a model that sees no column."
    )
    rows = [
        [party, listing(own["columns"], most=40) or "-", f"{own['rows']:,}", f"{own['contribution']:+.3f}"]
        for party, own in parties.items()
    ]
    shared = f"{run.summary['shared_rows']:,} rows are at every party, and only those are used."
    table = Table("Each party", shared, [["party", "columns", "its rows", "contribution"], *rows], words=2)
    picture = Picture("parties", "What each party's columns contribute", caption, figure)
    return Section("Parties", describe_parties(run.summary), [picture, table])
