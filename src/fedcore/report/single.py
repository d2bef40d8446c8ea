"""The report of one run."""

from collections import Counter
from pathlib import Path, PurePath

from fedcore.defaults import split_data
from fedcore.report import scores, training
from fedcore.report.benefit import benefit_section
from fedcore.report.explanations import explanation_section
from fedcore.report.page import Listing, Page, Section, Table, write_page
from fedcore.report.parties import parties_section
from fedcore.report.record import Record
from fedcore.report.timeline import timeline
from fedcore.results import SCORE_NAMES, describe_privacy
from fedcore.runs.claim import REPORT
from fedcore.text import duration, listing, plural, sites_named, size

MOST_TABLE_ROWS = 30
MOST_QUARANTINED = 100
MOST_ALERTS = 8
HEADLINES = SCORE_NAMES | {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "auc": "AUC",
    "attack_f1": "attack F1",
    "rmse": "RMSE",
}


def write_report(folder: Path, path: Path | None = None) -> Path:
    return write_page(path or folder / REPORT, lambda: _page(Record.read(folder)))


def data_name(spec: str) -> str:
    """Without the folders above it."""
    data_format, rest = split_data(spec)
    return PurePath(rest).name if data_format == "table" and rest else data_format


def _page(run: Record) -> Page:
    job, rounds = run.job, int(run.events["round"][-1]["round"]) if run.events["round"] else 0
    about = run.summary or next(iter(run.events["prepared"]), {})
    subject = f"Predicting {about['target']}" if about.get("features") else data_name(job["data"])
    how = f"{job.get('method') or job.get('vertical') or job['aggregator']}, {job['mode']}"
    where = "simulated" if run.is_simulated else "over the network"
    state = "" if run.summary else f" Not finished: round {rounds:,} of {job['rounds']:,}."
    return Page(
        title=f"{'Your own model' if job['model'] == 'external' else subject}: {how}",
        subtitle=f"Model {job['model']}, {plural(job['clients'], 'site')}, {where}.{state}",
        headlines=_headlines(run, rounds),
        alerts=_alerts(run),
        sections=[
            Section("Privacy", describe_privacy(run.summary) if run.summary else [], []),
            parties_section(run) if job.get("vertical") else benefit_section(run),
            Section("Training", [], [training.convergence(run), training.learning(run)]),
            Section(
                "Scores", [], [scores.per_class(run), scores.confusion_matrix(run), scores.per_site(run)]
            ),
            *([explanation_section(run.explanation)] if run.explanation else []),
            Section(
                "Sites",
                [],
                [training.weights(run), timeline(run), _quarantines(run), _sites(run), _rejections(run)],
            ),
            Section("Cost", [], [training.communication(run)]),
            Section(
                "Job", _left_out(about), [Listing("Save this as job.toml to run it again.", run.job_text)]
            ),
        ],
        is_live=not run.summary,
    )


def _headlines(run: Record, rounds: int) -> dict[str, str]:
    summary, last = run.summary, (run.events["round"] or [{"time": 0, "bytes_up": 0, "bytes_down": 0}])[-1]
    found = {
        f"test {name}": f"{summary[key]:.3f}"
        for key, name in HEADLINES.items()
        if summary.get(key) is not None
    }
    if not found and run.score in last:
        found[f"live {HEADLINES[run.score]}"] = f"{last[run.score]:.3f}"
    if summary.get("attack_success_rate") is not None:
        found["backdoor success"] = f"{summary['attack_success_rate']:.3f}"
    if summary.get("epsilon") is not None:
        found["epsilon"] = f"{summary['epsilon']:.3g}"
    found["rounds"] = f"{rounds:,}"
    if "time" not in last:  # the cohorts are secret
        return found
    found["simulated time" if run.is_simulated else "time"] = duration(last["time"])
    if summary and (goal := run.job.get("goal")):
        found[f"to reach {goal:g}"] = (
            "never" if summary["time_to_goal"] is None else duration(summary["time_to_goal"])
        )
    return found | {
        "sent up": size((summary or last)["bytes_up"]),
        "sent down": size((summary or last)["bytes_down"]),
    }


def _alerts(run: Record) -> list[str]:
    alerts = [f"Training broke down. {run.summary['stopped']}"] if run.summary.get("stopped") else []
    if slowed := run.events["slowed"]:
        alerts.append(
            f"Training diverged, so the learning rate was cut to {slowed[-1]['rate']:.3g} times the job's."
        )
    alerts += [
        f"The test scores lack the rows of site {listing(e['sites'])}." for e in run.events["unscored"][-1:]
    ]
    if quarantined := {event["site"] for event in run.events["quarantined"]}:
        alerts.append(f"Quarantined at some time: {sites_named(quarantined)}. The evidence is under Sites.")
    alerts += dict.fromkeys(event["text"] for event in run.events["warning"])
    more = [f"events.jsonl has {len(alerts) - MOST_ALERTS} more warnings."] * (len(alerts) > MOST_ALERTS)
    return alerts[:MOST_ALERTS] + more


def _sites(run: Record) -> Table | None:
    if not (sites := run.summary.get("per_client")) or run.job.get("vertical"):
        return None
    shown, caption = list(sites), ""
    if len(sites) > MOST_TABLE_ROWS:
        shown = list(scores.site_scores(run) or sites)[: MOST_TABLE_ROWS // 2]
        caption = f"The {len(shown)} with the lowest scores, of {len(sites):,}. summary.json has them all."
    if "dp" in run.job:
        caption += " Counts of rows have noise in them, or are withheld and shown as 1."
    keys = [key for key in HEADLINES if any(sites[site].get(key) is not None for site in shown)]
    counts = ("examples", "updates", "rejected", "late", "missed")
    rows = [["site", *map(HEADLINES.__getitem__, keys), "training rows", *counts[1:]]]
    for site in shown:
        own = ["-" if sites[site].get(key) is None else f"{sites[site][key]:.3f}" for key in keys]
        rows.append([site, *own, *(f"{sites[site][key]:,}" for key in counts)])
    return Table("Each site", caption, rows)


def _rejections(run: Record) -> Table | None:
    if not (rejected := run.events["rejected"]):
        return None
    reasons, counts = {e["site"]: e["reason"] for e in rejected}, Counter(e["site"] for e in rejected)
    rows = [[site, reasons[site], f"{count:,}"] for site, count in counts.most_common(MOST_TABLE_ROWS // 2)]
    caption = f"{len(rejected):,} in all, from {plural(len(counts), 'site')}."
    return Table("Rejected updates", caption, [["site", "last reason", "times"], *rows], words=2)


def _quarantines(run: Record) -> Table | None:
    if not (events := run.events["quarantined"]):
        return None
    last, counts = {event["site"]: event for event in events}, Counter(event["site"] for event in events)
    rows = [
        [s, last[s]["reason"].capitalize(), f"{n:,}", f"{last[s]['until']:,}"]
        for s, n in counts.most_common(MOST_QUARANTINED)
    ]
    caption = (
        f"{plural(len(counts), 'site')} behaved unlike real training. That can also be a fault, such as a "
        "broken loop. They were not chosen for a while, and then came back on probation."
    ) + " summary.json has them all." * (len(counts) > len(rows))
    return Table(
        "Quarantined sites", caption, [["site", "last evidence", "times", "until round"], *rows], words=2
    )


def _left_out(about: dict[str, dict[str, str]]) -> list[str]:
    names = [f"{name} ({why})" for name, why in about.get("left_out", {}).items()]
    return [f"Columns left out: {listing(names, most=30)}."] if names else []
