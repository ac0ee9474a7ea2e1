"""Profiles and pictures."""

import json
import sys
from xml.etree import ElementTree

import pytest

import cudaflow as cf
from kit import add, chain, ints, read
from test_analysis import foreign

NASTY = [
    *('"]; evil [label="x', "<script>alert(1)</script>", "<b>bold</b>", "a &amp; b &lt; &"),
    *(r"\N \G \l back\\", "{a|b}", "]]>", "naïve 日本", "--"),
]


@pytest.fixture
def diamond(stream):
    with stream.capture() as capture:
        stream.delay(0.002, label="first")
        with stream.fork(2) as (a, b):
            a.delay(0.001, label="short")
            b.delay(0.05, label="long")
        stream.launch(add(ints(0)))
    return capture.graph


def texts(svg):
    root = ElementTree.fromstring(svg)
    assert {e.tag.partition("}")[2] for e in root.iter()} <= {
        *("svg", "g", "title", "polygon", "path", "text")
    }
    return [element.text.replace("\xa0", " ") for element in root.iterfind(".//{*}text")]


def test_times_and_the_critical_path(diamond):
    report = cf.profile(diamond)
    assert [entry.name for entry in report.critical_path] == ["first", "long", "add"]
    assert report["long"].duration_us >= 49_000 > report["short"].duration_us >= 900
    assert report["long"].start_us == report["short"].start_us == report["first"].end_us
    assert report.total_us == pytest.approx(sum(e.duration_us for e in report.critical_path))
    assert (report[diamond["short"]].critical, len(diamond.nodes)) == (False, 4)
    assert str(report).splitlines()[2].split()[2:] == ["*", "kernel", "long"]


def test_it_runs_the_graph_as_often_as_asked(stream, graph):
    x, left = ints(0), ints(2)
    scratch = graph.add_alloc(1)
    with stream.capture(into=graph, after=scratch):
        stream.launch(add(x, 100))
        with stream.while_(left, label="loop") as body:
            body.launch(add(x))
            body.launch(add(left, -1))
    graph.instantiate()
    assert cf.profile(graph, stream, runs=3)["loop"].duration_us >= 0
    assert read(x) == 302
    assert cf.profile(cf.Graph()).nodes == ()


def test_foreign_kernels_are_timed_and_named(diamond):
    report = cf.profile(foreign(diamond))
    slowest = max(report.nodes, key=lambda entry: entry.duration_us)
    assert "delay" in slowest.name
    assert slowest.duration_us >= 49_000


def test_the_chrome_trace_has_one_row_for_each_branch(diamond, tmp_path):
    text = cf.profile(diamond).to_chrome_trace(tmp_path / "trace.json")
    events = {
        e["name"]: e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert json.loads(text)["traceEvents"] == list(events.values())
    assert {events["short"]["tid"], events["long"]["tid"]} == {1, 2}
    assert (events["long"]["ph"], events["long"]["args"]) == ("X", {"critical": True})


class TestPictures:
    @pytest.fixture(autouse=True)
    def _graphviz(self):
        pytest.importorskip("pygraphviz", exc_type=ImportError)

    def test_labels_kinds_bodies_and_races_are_drawn(self, stream, tmp_path):
        x = ints(0)
        with stream.capture() as capture, stream.fork(2) as (a, b):
            with a.while_(ints(0)) as body:
                body.launch(add(x), label="inside")
            b.fill(x, 0)
        svg = capture.graph.to_svg(tmp_path / "graph.svg")
        assert set(texts(svg)) >= {"inside", "kernel add", "while", "loop", "fill", "race"}
        assert svg == (tmp_path / "graph.svg").read_text() == capture.graph._repr_svg_()

    def test_a_profile_marks_the_critical_path_and_outlives_its_graph(self, diamond):
        report = cf.profile(diamond)
        diamond.close()
        assert sum(text.endswith(" µs") for text in texts(report.to_svg())) == 4
        assert report.to_svg().count('stroke="#ea580c"') == 3 + 2 * 2
        assert "<svg" in report._repr_html_()

    def test_text_stays_text(self, graph):
        for label in [*NASTY, "a\0b\n\ud800", " ", "x" * 10_000]:
            graph.add_empty(label=label)
        report = cf.profile(graph)
        assert set(texts(graph.to_svg())) >= {*NASTY, r"a\x00b\n\ud800"}
        page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
        assert {cell.text for cell in page.iter("td")} >= set(NASTY)
        assert {e["name"] for e in json.loads(report.to_chrome_trace())["traceEvents"]} > set(NASTY)

    def test_too_many_nodes_give_the_plain_repr(self):
        graph = chain(ints(0), *range(401))
        assert graph._repr_svg_() is None
        with pytest.raises(ValueError, match="400 nodes at most"):
            graph.to_svg()


def test_without_graphviz_the_plain_repr_shows(diamond, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert diamond._repr_svg_() is None
    assert "<svg" not in cf.profile(diamond)._repr_html_()
    with pytest.raises(ImportError, match="pictures extra"):
        diamond.to_svg()
