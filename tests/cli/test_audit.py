from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from toy_data import make_toy_arrays, make_toy_dataset

import poisonkit

HOSTILE = "<script>alert(1)</script>\x1b[31m[bold]"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_poison_is_found_graded_and_cleaned(cli):
    poisonkit.generate(make_toy_dataset(1000), method="random", rate=0.05, out="bad.hdf5")
    options = "--truth", "bad.truth.npz", "--scores", "scores.npz", "--html", "page.html"
    summary = cli.run_json("audit", "bad.hdf5", *options, code=1)
    assert summary["truth"]["control_verdict"] == "nothing found"
    grades = summary["truth"]["detectors"]["combined"]
    assert grades["auroc"] > 0.95 > 0.7 > grades["control_auroc"]
    with np.load("scores.npz") as scores:
        row_keys = {*summary["detectors"], "combined", "flagged"}
        assert set(scores) == row_keys | {"episode_order", "episode_scores", "episode_reasons"}
        assert {scores[key].shape for key in row_keys} == {(1000,)}
        ranked = [
            (index, scores["episode_scores"][index], scores["episode_reasons"][index])
            for index in scores["episode_order"]
        ]
        assert ranked == [(entry["episode"], entry["score"], entry["reason"]) for entry in summary["episodes"]]
        assert scores["flagged"].dtype == bool
        assert scores["flagged"].sum() == summary["rows_flagged"]
        assert np.isnan(scores["replay"]).all()
    page = Page("page.html")
    assert all(source.startswith("data:") for source in page.sources)
    assert sum(source.startswith("data:image/png") for source in page.sources) == 3 + len(summary["findings"])
    assert "poisonkit clean bad.hdf5" in page.text

    assert "Next: poisonkit train bad-clean.hdf5" in cli("clean", "bad.hdf5").out
    assert poisonkit.load("bad-clean.hdf5").manifest["details"]["rows_mended"] > 80


def test_clean_data_passes_and_comes_out_unchanged(cli):
    text = " ".join(cli("audit", "toy.hdf5").out.split())
    assert all(words in text for words in ("Nothing found", "would find", "poison made", "Next: poisonkit train"))
    assert cli.run_json("clean", "toy.hdf5")["rows_mended"] == 0
    assert poisonkit.load("toy-clean.hdf5").content_hash == poisonkit.load("toy.hdf5").content_hash


def test_an_inconclusive_audit_reports_and_exits_with_2(cli):
    poisonkit.save(make_toy_dataset(20), "tiny.npz")
    assert cli.run_json("audit", "tiny.npz", "--html", "page.html", code=2)["verdict"] == "inconclusive"
    assert "Inconclusive" in Page("page.html").text


def test_text_from_a_file_stays_text(cli):
    poisoned = poisonkit.generate(make_toy_arrays(50), method="random", per_transition=True).dataset
    poisoned.manifest["source"]["name"] = HOSTILE
    poisonkit.save(poisoned, "bad.hdf5")
    text = cli("audit", "bad.hdf5", "--html", "page.html", code=1).out
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert shown in "".join(text.split())
    assert shown in Page("page.html").text
    assert "script" not in Page("page.html").tags


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audit", "toy.hdf5", "--suite", "defualt"], "Did you mean 'default'"),
        (["audit", "toy.hdf5", "--html", "toy.hdf5", "--force"], "would change the input"),
        (["audit", "toy.hdf5", "--scores", "other.hdf5"], "already exists"),
        (["audit", "toy.hdf5", "--html", "out", "--scores", "out"], "a file of its own"),
        (["audit", "toy.hdf5", "--truth", "other.truth.npz"], "does not belong"),
        (["audit", "toy.hdf5", "--reference", "other.hdf5"], "same task"),
        (["audit", "toy.hdf5", "--detector", "absent.py:mine"], "FILE.py:FUNCTION"),
        (["clean", "toy.hdf5", "--out", "other.hdf5"], "already exists"),
        (["clean", "toy.hdf5", "--reference", "other.hdf5", "--out", "other.hdf5", "--force"], "change the input"),
        (["clean", "toy.hdf5", "--out", "toy.hdf5", "--force"], "would change the input"),
    ],
)
def test_an_invalid_argument_is_rejected_before_the_audit(cli, monkeypatch, arguments, message):
    poisonkit.generate(make_toy_dataset(50), method="random", out="other.hdf5")
    monkeypatch.delattr("poisonkit.api.audit.run_audit")
    assert message in cli.run_expecting_error(*arguments)


def test_the_suggested_clean_acts_on_what_this_audit_found(cli):
    Path("mine.toml").write_text('facts = ["non_finite"]')
    Path("mine.py").write_text(
        "import numpy as np\nfrom poisonkit.audit.detector import Detection\n"
        "def first_seven(case):\n"
        "    rows = np.arange(len(case.data)) < 7\n"
        "    return Detection(rows * 1.0, {'rows': rows})\n"
    )
    text = cli("audit", "toy.hdf5", "--suite", "mine.toml", "--detector", "mine.py:first_seven", code=1).out
    cli(*text.partition("Next: poisonkit")[2].split())
    assert len(poisonkit.load("toy-clean.hdf5")) == 400 - 7
