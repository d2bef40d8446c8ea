"""A whole audit, and what it has and has not shown."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from fedcore.auditing.history import History, Tampered, Trust
from fedcore.auditing.replay import Replay, code_in
from fedcore.auditing.witnesses import hear, witnesses_in
from fedcore.errors import Refused
from fedcore.identity.certificates import read_certificates
from fedcore.identity.credentials import AUTHORITY, SERVER
from fedcore.identity.signing import Authority, is_authority
from fedcore.job import Job
from fedcore.layout import BESIDE, Layout, Tensors, allocate_all, sha256
from fedcore.ledger.entries import KEPT, WITNESS
from fedcore.runs.claim import LEDGER, MODEL, SUMMARY
from fedcore.runs.model_file import read_model
from fedcore.text import listing, plural, sites_named


def audit(folder: Path, witnesses: Sequence[Path], certs: Path | None, *, run_code: bool) -> Iterator[str]:
    """Yields a sentence for each finding. Raises Tampered at the first fault."""
    folder = folder.parent if folder.name == LEDGER else folder
    if not (folder / LEDGER).is_file():
        raise Refused(f"There is no {folder / LEDGER}. Name the folder of a run that had --ledger.")
    history = History(folder / LEDGER, _trust_in(certs) if certs else None)
    updates = {site: count for (kind, site), count in history.counts.items() if kind == "update"}
    yield (
        f"The chain of {history.length:,} entries is whole, with {plural(len(history.seals), 'seal')} by the "
        f"server and {plural(sum(updates.values()), 'update')} signed by {plural(len(updates), 'site')}."
    )
    if history.opened["simulated"]:
        yield "The run was simulated, so its keys stand for nobody."
    elif not certs:
        yield "Not checked: whose keys those are. Pass the authority's certificate with --certs."
    if restarts := history.counts["resumed", ""]:
        versions = listing(map(str, history.returns))
        yield f"The server resumed {plural(restarts, 'time')}, from version {versions}."
    yield from _check_end(folder, history)
    yield from _hear_all(folder, witnesses, history)
    yield from _replay(folder, history, run_code)


def _trust_in(certs: Path) -> Trust:
    found = read_certificates(certs / AUTHORITY if certs.is_dir() else certs)
    servers = [
        read_certificates(path)[0] for name in ("pem", "crt") for path in certs.glob(f"{SERVER}.{name}")
    ]
    if not (issuers := list(filter(is_authority, found))):
        raise Refused(f"{certs} holds no authority's certificate. Pass {AUTHORITY}.")
    return Trust(Authority(issuers), servers)


def _check_end(folder: Path, history: History) -> Iterator[str]:
    seal = history.last_seal
    if not (has_finished := "file" in seal):
        if (folder / SUMMARY).exists():
            raise Tampered("The run has finished, but its ledger has no last seal, so it was cut short.")
        yield f"The run has not finished. Entries after {seal['number']:,} are not sealed yet."
    elif history.length > seal["number"]:
        raise Tampered(f"Entry {seal['number'] + 1:,} was added after the last seal.")
    if not (folder / MODEL).exists():
        return
    state = read_model(folder / MODEL)
    is_another_file = has_finished and sha256(state) != seal["file"]
    # What travels beside a model is not in its file, so then only the file's own hash can be checked.
    is_whole = not any(name.startswith(BESIDE) for name in history.layout.places)
    if is_another_file or (is_whole and _moving_digest(state, history.layout) != seal["model"]):
        raise Tampered(f"{folder / MODEL} is not the model that the ledger ends with.")
    if has_finished:
        yield f"{MODEL} is its last version, {seal['version']:,}."


def _moving_digest(state: Tensors, layout: Layout) -> str:
    segments = allocate_all(layout.moving)
    for name, view in layout.views(segments).items():
        if name not in state or state[name].shape != view.shape:
            return ""
        view.copy_(state[name])
    return sha256(segments)


def _hear_all(folder: Path, named: Sequence[Path], history: History) -> Iterator[str]:
    heard = [hear(path, history) for path in witnesses_in(folder)]
    for place in named:
        if not any(found := [hear(path, history) for path in witnesses_in(place)]):
            raise Refused(
                f"There is no {WITNESS} of this run in {place}. It is in the site's folder for the run."
            )
        heard += found
    testimonies = {testimony.site: testimony for testimony in heard if testimony}
    if not testimonies:
        yield f"Not checked: whether the sites were shown this history. Pass each {WITNESS} with --witness."
        return
    seals = plural(sum(testimony.seals for testimony in testimonies.values()), "seal")
    yield f"All {seals} kept by {sites_named(testimonies)} are in it."
    if silent := [site for kind, site in history.counts if kind == "joined" and site not in testimonies]:
        yield f"Not checked: the witness of {sites_named(silent)}."
    if lacking := [f"{t.unrecorded:,} of site {t.site}" for t in testimonies.values() if t.unrecorded]:
        yield f"Sent, but not recorded: {listing(lacking)}. A crash or the end of the run can lose an update."


def _replay(folder: Path, history: History, run_code: bool) -> Iterator[str]:
    try:
        job = Job.model_validate(history.opened["job"])
    except (ValidationError, KeyError):
        raise Tampered("The ledger's job is malformed.") from None
    if not (job.keep_updates and (folder / KEPT).is_dir()):
        yield "Not checked: the arithmetic. A replay needs the updates that --keep-updates saves."
        return
    if (files := code_in(job)) and not run_code:
        yield f"Not checked: the arithmetic. It would run {listing(files)}: read that, then pass --run-code."
        return
    (replay := Replay(folder, history, job)).run()
    rounding = f", {replay.close:,} of them within rounding" if replay.close else ", bit for bit"
    yield f"Replaying the updates gives all {plural(replay.exact + replay.close, 'step')}{rounding}."
    if not replay.weighs_by_rows:
        yield f"Not checked: the weights that --selector {job.selector} gave the updates."
    if odd := [site for site, rows in history.counted_rows.items() if rows - history.signed_rows[site]]:
        yield f"Not checked: the rows counted for {sites_named(odd)}, which signed for no such number."
