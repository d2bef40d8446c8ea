"""Events and results, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedcore.defaults import sites_bring_their_own
from fedcore.job import Job
from fedcore.results import SCORE_NAMES, describe_benefit, describe_parties, describe_privacy
from fedcore.text import listing, plural, printable, sites_named, size


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns: the first `left` to the left, and the rest to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def describe_job(job: Job) -> str:
    data = f"the sites' own {job.data} data" if sites_bring_their_own(job.data) else job.data
    what = "the sites' own model" if job.model == "external" else f"{job.model} on {data}"
    guards = [job.dp, "secure aggregation" * job.secure_aggregation, "ledger" * job.ledger]
    return ", ".join(
        filter(
            None,
            [job.mode, job.method or job.vertical or job.aggregator, job.split, job.codec, *guards, what],
        )
    )


def describe_preparation(digest: Mapping[str, Any]) -> list[str]:
    classes = f" ({listing(digest['classes'])})" if digest["classes"] else ""
    columns = f" from {plural(len(digest['features']), 'column')}" if digest["features"] else ""
    lines = [f"{digest['task'].capitalize()}: predicting '{digest['target']}'{classes}{columns}."]
    for reason in sorted(set(digest["left_out"].values())):
        names = [f"'{name}'" for name, why in digest["left_out"].items() if why == reason]
        lines.append(f"Left out ({reason}): {listing(names, most=20)}.")
    if digest["favoured"]:
        lines.append(f"Rare, and so predicted from a lower probability: {listing(digest['favoured'])}.")
    return lines


def describe_scores(event: Mapping[str, Any]) -> str:
    scores = [f"{name} {event[name]:.3f}" for name in (*SCORE_NAMES, "loss") if name in event]
    traffic = [f"{way} {size(event[f'bytes_{way}'])}" for way in ("up", "down") if f"bytes_{way}" in event]
    return "  ".join([*scores, *traffic])


def describe_time(event: Mapping[str, Any]) -> str:
    return f"{event['time']:.1f} s" if "time" in event else ""


def describe_trouble(event: Mapping[str, Any]) -> str | None:
    """The sentence for an event that the operator should notice, or None for any other."""
    site, reason = event.get("site"), str(event.get("reason")).rstrip(".")
    match event["event"]:
        case "rejected":
            return f"Rejected the update of site {site}: {reason}."
        case "refused":
            return f"Refused site {site}: {reason}."
        case "dropped":
            return f"Lost site {site}: {reason}."
        case "left":
            return f"Site {site} left: {reason}."
        case "overdue":
            return f"No longer waiting for site {site}: {reason}. It takes part again once it answers."
        case "deadline":
            return f"Round {event['round']} reached its deadline without {sites_named(event['missing'])}."
        case "late" if not event["spare"]:
            return f"The update of site {site} took {event['seconds']:.1f} s and came too late to count."
        case "slowed":
            return f"Training diverged, so the learning rate is now {event['rate']:.3g} times the job's."
        case "quarantined":
            return f"Site {site} is quarantined until round {event['until']}: {reason}."
        case "released":
            return f"Site {site} is out of quarantine, on probation."
        case "unchanged":
            return f"The model is unchanged: {reason}."
        case "unscored":
            return (
                f"The final scores lack the test rows of {sites_named(event['sites'])}, which did not answer."
            )
        case "waiting":
            return _describe_wait(event)
        case "warning" | "notice":
            return str(event["text"])
    return None


def _describe_wait(event: Mapping[str, Any]) -> str:
    states = {"training": "still training", "silent": "not answering", "offline": "offline"}
    whom = "; ".join(f"{sites_named(event[key])} ({state})" for key, state in states.items() if event[key])
    waiting = f"Waiting for {whom or 'a site to join or recover'}."
    if event["needed"] <= 0:
        return waiting
    advice = " To go on with fewer, restart the server with a lower --quorum." if event["lowerable"] else ""
    return f"Too few sites remain: {plural(event['needed'], 'more update')} needed. {waiting}{advice}"


def describe_result(summary: Mapping[str, Any]) -> str:
    value = summary[summary["score"]]
    score = "" if value is None else f" Test {SCORE_NAMES[summary['score']]} {value:.3f}."
    virtual = (
        "" if summary["virtual_seconds"] is None else f" ({summary['virtual_seconds']:,.1f} s simulated)"
    )
    lines = [f"Finished {plural(summary['rounds'], 'round')} in {summary['seconds']:.1f} s{virtual}.{score}"]
    lines += describe_benefit(summary) + describe_parties(summary) + describe_privacy(summary)
    lines += [f"Training broke down. {summary['stopped']}"] if summary["stopped"] else []
    for site, record in summary["per_client"].items() if not virtual else ():
        counts = ", ".join(f"{record[key]} {key}" for key in ("late", "missed", "rejected") if record[key])
        if counts and record["updates"] < summary["updates"] / len(summary["per_client"]) / 2:
            lines.append(
                f"Site {site} had little say: {plural(record['updates'], 'update')} counted ({counts})."
            )
    if (importance := summary.get("importance")) and summary["features"]:
        lines.insert(1, f"Strongest features: {', '.join(list(importance)[:5])}.")
    if quarantined := summary.get("quarantined"):
        lines.insert(1, f"Quarantined at some time: {sites_named(quarantined)}.")
    if summary.get("personal"):
        lines.insert(1, "That is with each site's own model, which is in its folder, site-*.")
    if summary["job"].get("vertical"):
        lines.insert(1, "Each party has its own part of the model, in its folder, site-*.")
    files = "model, the summary and report.html" if summary["job"].get("report") else "model and the summary"
    return "\n".join(map(printable, [*lines[:12], f"The {files} are in {summary['folder']}"]))
