"""Reports, as a browser shows them."""

import base64
import json
import shutil
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest
from federation import adding, until
from hospitals import patients
from PIL import Image

from fedcore.cli.explain import VALUES

SITE = "<img src=x onerror=alert(1)>"
COLUMN = "</text><script>alert(2)</script>"
CLASS = "$\\bad{$ <b>&amp;"
TARGET = "</title><i>{{ 7*7 }}"


@pytest.fixture
def visit():
    """Opens a page, and fails if it ran a script, fetched anything or has a broken picture."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=quiet) as browser,
    ):

        def visit(path):
            page, trouble = browser.new_page(viewport={"width": 1000, "height": 800}), []
            for kind in ("dialog", "console", "pageerror"):
                page.on(kind, lambda event: trouble.append(event))
            page.on(
                "request",
                lambda r: r.is_navigation_request() or r.url.startswith("data:") or trouble.append(r),
            )
            page.goto(Path(path).resolve().as_uri())
            assert not trouble
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
            assert page.evaluate("document.documentElement.scrollWidth") <= 1000
            return page

        yield visit


def words_in(page, figure):
    source = page.locator(f"#{figure} img").get_attribute("src")
    return set(ElementTree.fromstring(base64.b64decode(source.partition(",")[2])).itertext())


def test_markup_in_names_stays_text(fed, simulate, visit):
    frame = patients(400).rename(columns={"age": COLUMN, "diagnosis": TARGET}).replace({"Malignant": CLASS})
    frame.replace({"Zürich": SITE}).to_csv("f.csv", index=False)
    options = {"data": "f.csv", "target": TARGET, "site_column": "city", "method": "iflf", "rounds": 5}
    result = simulate(report=True, **options)
    shutil.copy(result.report, "alone.html")
    page = visit("alone.html")
    assert page.locator("script, i, b, img:not([src^='data:'])").count() == 0
    assert TARGET in page.title()
    assert COLUMN in words_in(page, "importance")
    assert CLASS in words_in(page, "confusion")
    assert set(result.summary["per_client"]) <= words_in(page, "timeline")
    assert page.locator("dd").first.inner_text() == f"{result.summary['accuracy']:.3f}"
    assert page.locator("pre").inner_text() == (result.report.parent / "job.toml").read_text()
    figures = page.evaluate("[...document.querySelectorAll('figure')].map(figure => figure.id)")
    assert {
        "convergence",
        "learning-rate",
        "classes",
        "sites",
        "weights",
        "communication",
        "importance-by-class",
        "importance-by-site",
    } < set(figures)
    for name in figures:
        assert Image.open(result.report.parent / f"figures/{name}.png").convert("L").getextrema()[0] < 100
        assert ElementTree.parse(result.report.parent / f"figures/{name}.svg").getroot().tag.endswith("svg")

    fed.command("explain", result.report.parent, "f.csv", "--row=1", "--out=e").ends()
    page = visit("e/explanation.html")
    assert page.locator("script, i, b").count() == 0
    assert COLUMN in words_in(page, "importance")


def test_markup_in_a_sites_name_and_its_reason_stays_text(fed, simulate, visit):
    folder = Path(simulate(clients=2, rounds=2).summary["folder"])
    for name in ("summary.json", "events.jsonl"):  # no certificate can have this name, but a file can
        (folder / name).write_text((folder / name).read_text().replace('"1"', json.dumps(SITE)))
    with (folder / "events.jsonl").open("a") as events:
        events.write(
            json.dumps({"event": "rejected", "time": 0.1, "site": SITE, "reason": COLUMN}) + "\n{torn"
        )
    page = visit(fed.command("report", folder).ends().output.strip())
    assert page.locator("script, img:not([src^='data:'])").count() == 0
    assert {SITE, COLUMN} <= set(page.locator("td").all_inner_texts())
    assert {SITE, "rejected"} <= words_in(page, "timeline")


def test_the_page_does_not_grow_with_the_clients(simulate, visit):
    options = {"data": "synthetic", "mode": "semi-async", "epochs": 1, "batch_size": 500, "rounds": 4}
    few, many = (simulate(clients=n, per_round=n // 2, report=True, **options).report for n in (100, 1000))
    assert many.stat().st_size < 2 * few.stat().st_size
    heights = [visit(path).evaluate("document.body.scrollHeight") for path in (few, many)]
    assert heights[1] < 1.05 * heights[0]
    assert "staleness" in words_in(visit(many), "timeline")


def test_a_comparison_has_a_table_and_bands(fed, simulate, visit):
    result = simulate(method=["fedavg", "fedyogi"], seeds=2, rounds=3, out="grid", workers=1)
    page = visit(fed.command("report", "grid").ends().output.strip())
    rows = [row.split("\t") for row in page.locator("table").first.inner_text().strip().split("\n")]
    assert [row[:2] for row in rows[1:]] == [
        [own.method, f"{own.accuracy:.3f} ± {own.accuracy_std:.3f}"] for own in result.table.itertuples()
    ]
    assert {"fedavg", "fedyogi"} <= words_in(page, "convergence")
    assert Path("grid/figures/convergence.svg").read_text().count("PolyCollection") >= 6

    first, *_, last = (summary["folder"] for summary in result.summaries)
    assert "another run's report" in fed.command("report", first, last, "--out", first).ends(2).log
    assert "There is no run in nowhere" in fed.command("report", "nowhere").ends(2).log
    Path(last, "summary.json").write_text("{")
    assert "damaged" in fed.command("report", last).ends(2).log


def test_the_report_is_refreshed_during_a_run(fed):
    def body(model, task):
        assert task.round < 3 or seen.wait(80)
        adding(1)(model, task)
        task.report(loss=1 / task.round)

    seen, report = threading.Event(), fed.run / "report.html"
    fed.serve_external(2, 3, "--report")
    sites = [fed.site(number, body) for number in (1, 2)]
    until(lambda: report.exists() and "Not finished: round 2 of 3" in report.read_text())
    assert 'http-equiv="refresh"' in report.read_text()
    seen.set()
    fed.server.ends()
    assert all(site.result(30) for site in sites)
    assert "refresh" not in report.read_text()


def test_tensorboard_has_every_round(simulate):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = simulate(rounds=4, tensorboard=True)
    logged = EventAccumulator(f"{result.summary['folder']}/tensorboard").Reload().Scalars("accuracy")
    assert [event.step for event in logged] == [1, 2, 3, 4]
    assert [event.value for event in logged] == pytest.approx(result.rounds.accuracy.tolist())


def test_a_page_replaces_no_file_that_is_not_ours(fed, simulate):
    folder = simulate(rounds=1, model="linear").summary["folder"]
    for name, words in {
        "mine.html": ["report", folder, "--out=mine.html"],
        VALUES: ["explain", f"{folder}/model.safetensors", "digits", "--out=."],
    }.items():
        (fed.folder / name).write_text("mine")
        assert "fedcore did not write it" in fed.command(*words).ends(2).log
        assert (fed.folder / name).read_text() == "mine"
