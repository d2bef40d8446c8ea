"""summary.json. docs/runs.md describes its keys."""

import math
import statistics
from typing import Any

from fedcore.attacks import attack_of
from fedcore.privacy import promise_of
from fedcore.programs.run import Run
from fedcore.selection import Site
from fedcore.selection.candidates import MEGABIT
from fedcore.text import natural_order


def make_summary(run: Run, model_sha256: str) -> dict[str, Any]:
    progress = run.progress
    sites = sorted((s for s in run.roster.sites.values() if s.joined), key=lambda s: natural_order(s.id))
    accuracies = [a for scores in progress.site_scores.values() if (a := scores.get("accuracy")) is not None]
    attackers = attack_of(run.job).attackers(run.job) if run.job.attack else set()
    clusters = run.plan.aggregator.clusters()
    common, buffer = run.summary(run.score_name), run.plan.pace.buffer
    return common | {
        "job": common["job"] | {"buffer": None if math.isinf(buffer) else buffer},
        "late": sum(site.late for site in sites),
        **(run.preparation.digest() if run.preparation else {}),
        **_privacy(run),
        **({"attackers": [site.id for site in sites if site.share in attackers]} if run.job.attack else {}),
        "accuracy_variance": statistics.pvariance(accuracies) if accuracies else None,
        **_over_sites(
            [
                own
                for scores in progress.site_scores.values()
                if (own := scores.get(run.score_name)) is not None
            ]
        ),
        "personal": bool(run.plan.local.is_personal or run.plan.aggregator.tailors),
        "participation": _jain([site.updates for site in sites]),
        "selection": run.plan.selector.details(),
        "quarantined": {
            site.id: {"evidence": site.offences, "still": bool(site.quarantined_until)}
            for site in sites
            if site.offences
        },
        "per_client": {
            site.id: {
                **dict.fromkeys(progress.scores or [run.score_name]),
                **progress.site_scores.get(site.id, {}),
                **({"cluster": clusters[site.id]} if site.id in clusters else {}),
                "examples": site.examples,
                "updates": site.updates,
                "rejected": site.rejected,
                "late": site.late,
                "missed": site.missed,
                "reported": site.metrics,
                **_measured(site, run),
            }
            for site in sites
        },
        "model_sha256": model_sha256,
    }


def _over_sites(scores: list[float]) -> dict[str, float | None]:
    worst = sorted(scores)[: -(-len(scores) // 10)]
    return {
        "site_mean": statistics.fmean(scores) if scores else None,
        "worst_decile": statistics.fmean(worst) if scores else None,
    }


def _privacy(run: Run) -> dict[str, Any]:
    """Sites that keep their own budgets never go beyond the job's epsilon, so that is what is stated."""
    if not (promise := promise_of(run.job)):
        return {}
    noisy = run.plan.noisy
    return {
        "epsilon": run.spending.epsilon if run.spending else promise.epsilon,
        "delta": promise.stated_delta,
        "privacy_unit": promise.unit,
        "privacy": {
            "trusts_server": not promise.is_kept_by_sites,
            "exact_scores": run.plan.is_experiment,
            **({"sampling": noisy.scheme.sampling, "multiplier": noisy.scheme.multiplier} if noisy else {}),
        },
    }


def _measured(site: Site, run: Run) -> dict[str, Any]:
    """From its last task."""
    computing, transfer, moved = (
        site.compute_seconds,
        site.transfer_seconds,
        2 * run.dispatcher.free.model_bytes,
    )
    return {
        "trust": site.trust,
        "rows_per_second": site.examples * run.job.epochs / computing
        if computing and not run.job.dp
        else None,
        "mbps": moved / MEGABIT / transfer if transfer > 1e-9 else None,
        "resources": site.resources,
    }


def _jain(counts: list[int]) -> float | None:
    """1 if all are equal, and 1 / n if one has them all."""
    return sum(counts) ** 2 / len(counts) / sum(count**2 for count in counts) if any(counts) else None
