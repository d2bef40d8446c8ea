"""The commands and programs in the guides, as written. In a block with a server, all lines run at once."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import figures
import pytest
import torch
from hospitals import patients

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def script(*words):
    sys.argv = list(map(str, words))
    runpy.run_path(sys.argv[0], run_name="__main__")


def run(fed, block):
    """What each line printed. Only the port differs from the page."""
    first, *others = lines = [shlex.split(line, comments=True) for line in block.splitlines()]
    if first[1] != "serve":
        return [fed.command(*words[1:]).ends().output for words in lines]
    server = fed.command(*first[1:], "--port=0")
    address = server.says(r"Serving on ([\d.]+:\d+)")[1]
    sites = [
        fed.fork(script, *words, address) if program == "python" else fed.command(*words, "--server", address)
        for program, *words in others
    ]
    return [server.ends().log, *(site.ends().output for site in sites)]


def follow(fed, page):
    (fed.folder / "examples").symlink_to(ROOT / "examples")
    return [run(fed, block) for block in blocks(page, "sh")]


def test_the_readme_in_three_terminals(fed):
    assert float(re.search(r"Test accuracy ([\d.]{5})", run(fed, blocks("README.md", "sh")[1])[0])[1]) > 0.9


def test_the_hospitals_guide(fed):
    (fed.folder / "sites").mkdir()
    for seed, name in enumerate(["sites/north", "sites/south", "sites/west", "new_patients"]):
        patients(600, seed).to_csv(fed.folder / f"{name}.csv", index=False)
    compared, _, (predicted, explained), private, _ = follow(fed, "docs/hospitals.md")
    assert "pooled" in compared[0]
    assert "local only" in (fed.folder / "study/report.html").read_text()
    truth = patients(600, 3).diagnosis
    assert (
        sum(f",{label}," in line for label, line in zip(truth, predicted.splitlines()[1:], strict=True)) > 480
    )
    assert "marker" in explained
    assert "Each row is hidden from everybody" in private[0]


def test_the_researchers_guide(fed):
    compared, *_ = follow(fed, "docs/researchers.md")
    assert all(method in compared[0] for method in ("fedavg", "fedbuff", "scaffold"))
    assert (fed.folder / "compared/report.html").exists()
    (program,) = blocks("docs/researchers.md", "python")
    (fed.folder / "program.py").write_text(program + "assert curves.shape == (10, 2)")
    assert fed.fork(script, "program.py").ends().output.count("top-k") == 2


def test_the_engineers_guide(fed):
    for _, *sites in follow(fed, "docs/engineers.md"):
        assert [float(site.split()[-1]) > 0.9 for site in sites] == [True, True]


def test_the_guide_to_extending(fed):
    follow(fed, "docs/extending.md")
    (summary,) = (json.loads(path.read_text()) for path in fed.folder.glob("runs/*/summary.json"))
    assert summary["accuracy"] > 0.8
    assert {site["updates"] for site in summary["per_client"].values()} == {30}
    examples = "".join(path.read_text() for path in ROOT.glob("examples/*.py"))
    assert [shown in examples for shown in blocks("docs/extending.md", "python")] == [True] * 3


def test_every_recommendation_is_a_job_that_can_run():
    from fedcore.completion import make_job
    from fedcore.programs.plan import make_plan
    from fedcore.vertical.plan import make_vertical_plan

    advice = re.findall(
        r"^\|[^|]*\| `--([\w-]+) ?(.*?)`", (ROOT / "docs/methods.md").read_text(), re.MULTILINE
    )
    assert len(advice) > 10
    for option, value in advice:
        job = make_job({"clients": 10, option.replace("-", "_"): value or True})
        (make_vertical_plan if job.vertical else make_plan)(job)


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (p, *link) for p in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", p.read_text())
    ]
    targets = [(page.parent / path if path else page, anchor) for page, path, anchor in links]
    assert len(targets) > 100
    assert [
        (to, anchor) for to, anchor in targets if not to.exists() or (anchor and anchor not in anchors(to))
    ] == []


def small_resnet(*words):
    import transformers

    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    script(ROOT / "examples/resnet.py", *words)


def small_gpt(*words):
    import tokenizers
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(words[1])], vocab_size=300)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained("model")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=300, n_embd=64, n_layer=1, n_head=2, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    script(ROOT / "examples/lora.py", *words)


@pytest.mark.parametrize("example", [small_resnet, small_gpt])
def test_the_pretrained_examples_on_small_models_of_their_kind(fed, example):
    server = fed.serve_external(1, 10)
    words = [1, *[ROOT / "docs/ledger.md"] * (example is small_gpt), "--model=model", "--server", fed.address]
    *_, before, after = fed.fork(example, *words, HF_HUB_OFFLINE="1").ends().output.split()
    server.ends()
    if example is small_resnet:
        assert float(after) > 0.5
    else:
        assert float(after) < float(before)
        assert fed.summary["bytes_down"] < 2 * sum(tensor.nbytes for tensor in fed.model.values())


def test_figures_are_regenerated_in_their_places(tmp_path):
    for folder in ("docs", "benchmarks"):
        (tmp_path / folder).mkdir()
    (tmp_path / "benchmarks/two.py").write_text("import sys; print(f'| a |\\n\\nnoise\\n| {sys.argv[1]} |')")
    text = "Top\n`benchmarks/two.py FOLDER/x`\n| {} |\nWords\n| {} |\n`benchmarks/other.py`\n| kept |\n"
    (page := tmp_path / "docs/page.md").write_text(text.format("old", "older"))
    figures.regenerate(page, "data", ["two"])
    assert page.read_text() == text.format("a", "data/x")
