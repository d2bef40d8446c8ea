"""Acting on what the aggregator thinks of the sites."""

import math
from collections.abc import Mapping

from fedcore.aggregation import Standing
from fedcore.programs.run import Run

FIRST_TERM = 8  # turns that the site would have had; it doubles with each offence


def apply_standings(run: Run, standings: Mapping[str, Standing]) -> None:
    """A majority always stays in, and as many sites as an aggregation needs."""
    roster = run.roster
    for site_id, (trust, offence) in standings.items():
        if not (site := roster.sites.get(site_id)):
            continue
        site.trust = trust
        has_room = roster.active > max(run.plan.pace.minimum, len(roster.members) // 2 + 1)
        if offence and has_room and not site.quarantined_until:
            turns = FIRST_TERM * 2 ** min(len(site.offences), 30)
            site.quarantined_until = (
                run.progress.rounds + 1 + math.ceil(turns * run.job.clients / run.job.per_round)
            )
            site.offences.append(offence)
            roster.quarantined.add(site_id)
            run.log("quarantined", site=site_id, reason=offence, until=site.quarantined_until)
        run.dispatcher.refresh(site_id)


def release_those_due(run: Run) -> None:
    for site in [run.roster.sites[site_id] for site_id in sorted(run.roster.quarantined)]:
        if site.quarantined_until <= run.progress.rounds:
            site.quarantined_until = 0
            run.roster.quarantined.remove(site.id)
            run.dispatcher.refresh(site.id)
            run.log("released", site=site.id)
