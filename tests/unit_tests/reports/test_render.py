import json
from html.parser import HTMLParser

import numpy as np
import pytest
from rich.console import Console

from megatron.hotpath.analysis.findings import Finding, costliest_first
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.reports import Document, HeatMap, StepChart, Table, charts, show
from megatron.hotpath.reports.page import to_html
from megatron.hotpath.reports.terminal import print_table

ODD = '"><script src=x>[bold]:smile:{{7}}\x1b[2J\udcff'
SHOWN = r'"><script src=x>[bold]:smile:{{7}}\x1b[2J\udcff'
DOCUMENT = Document(
    title=ODD,
    summary=ODD,
    tables=[Table(ODD, [ODD], [[ODD]], ODD)],
    findings=[Finding("gc", [1], np.float32(2), ODD, ODD)],
    warnings=[ODD],
    timeline=StepChart(ODD, [1, 2], {ODD: [1.0, 2.0]}),
    heat_map=HeatMap(ODD, [0], [1, 2], np.array([[1, np.nan]])),
    next_command=ODD,
    data={"figures": np.array([1, np.nan])},
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_a_page_that_loads_nothing():
    page = Page(to_html(DOCUMENT))
    assert not page.names & {"script", "src", "href", "link", "img"}
    assert page.text.count(SHOWN) == 14


def test_backticks_become_code_in_a_page_and_what_they_hold_stays_text():
    finding = Finding("gc", [], None, "In /a`b`c.py.", "Run `hotpath trace <b>` (or `x`); 1 ` 2.")
    page = to_html(Document("", findings=[finding], warnings=["See `y`."]))
    assert "Run <code>hotpath trace &lt;b&gt;</code> (or <code>x</code>); 1 ` 2." in page
    assert "In /a`b`c.py." in page and "See <code>y</code>." in page


def test_users_text_stays_text_in_a_terminal(capsys):
    show(DOCUMENT)
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert out.count(SHOWN) == 10


def test_json_keeps_text_whole_and_has_no_nan(capsys):
    show(DOCUMENT, as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["warnings"], result["figures"]) == ([ODD], [1, None])


def test_one_slow_rank_in_a_thousand_shows_in_a_heat_map_of_bounded_size():
    ms = np.full((1000, 900), 100.0)
    ms[777] = 130
    cells = charts.cells(HeatMap("", range(1000), range(900), ms))
    assert len(cells.rows) <= charts.MAX_ROWS and len(cells.columns) <= charts.MAX_COLUMNS
    assert [label for label, row in cells.rows if row[0][0]] == ["ranks 768-783"]


def test_findings_of_unknown_cost_come_last():
    findings = [Finding("gc", [], ms, "", "") for ms in (None, 0.0, 5.0)]
    assert [f.ms_per_step for f in costliest_first(findings)] == [5.0, 0.0, None]


def test_ranks_are_named_in_runs():
    assert name_numbers("rank", [3]) == "rank 3"
    assert name_numbers("rank", [7, 0, 1, 2, 9, 11], limit=2) == "ranks 0-2, 7 and 2 more"


@pytest.mark.parametrize("width", [30, 60, 80, 200])
def test_a_narrow_terminal_cuts_no_number_and_no_short_word(capsys, width):
    row = ["optimizer", *[1_234_567.89] * 4, "within noise", "a long sentence " * 9]
    columns = ["Phase", "A ms", "B ms", "Most on rank", "%", "Verdict", "Why"]
    print_table(Console(width=width), Table("", columns, [row]))
    lines = capsys.readouterr().out.splitlines()
    (first,) = [line for line in lines if "optimizer" in line]
    assert first.count("1,234,567.89") == 4 and "within noise" in first
    assert " ".join(lines).count("sentence") == 9
    assert max(map(len, lines)) <= max(width, 100)
