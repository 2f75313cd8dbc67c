"""One table layout, for pipes and for terminals of any width."""

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from nestguard.reports.terminal import Money, Styled, Table


def drawn(table, width):
    return "".join(segment.text for segment in table.fitted(width).segments)


def test_figures_are_aligned_right():
    table = Table(("job", "cost"), [("翻訳", "$1"), ("a", "$10.50")], right=["cost"])
    assert str(table).splitlines() == ["job     cost", "翻訳      $1", "a     $10.50"]


def test_a_table_without_headers_has_only_its_rows():
    assert str(Table((), [("ok", "a"), ("warning", "b")])) == "ok       a\nwarning  b"


def test_optional_columns_are_dropped_last_first():
    table = Table(("job", "cost", "time"), [("a", "$1", "5s")], optional=("cost", "time"))
    assert drawn(table, 15).split() == ["job", "cost", "time", "a", "$1", "5s"]
    assert drawn(table, 14).split() == ["job", "cost", "a", "$1"]


@given(st.lists(st.text("ab翻 ", max_size=40), min_size=3, max_size=3), st.integers(10, 60))
def test_wrapping_fits_the_width_and_loses_no_text(row, width):
    text = drawn(Table((), [row]), width)
    assert all(cell_len(line) <= width for line in text.splitlines())
    assert sorted("".join(text.split())) == sorted("".join(row).replace(" ", ""))


@given(st.lists(st.integers(0, 10**4) | st.integers(0, 10**11), min_size=1, max_size=6))
def test_a_money_column_has_one_precision_and_hides_no_amount(amounts):
    lines = str(Table(["cost"], [[Money(each)] for each in amounts], right=["cost"])).split("\n")
    assert len({line.index(".") for line in lines[1:]}) == 1
    for micro, line in zip(amounts, lines[1:], strict=True):
        dollars = float(line.replace("$", "").replace(",", ""))
        assert abs(dollars * 10**6 - micro) <= 5001 and bool(dollars) == bool(micro)


def test_cents_are_enough_until_an_amount_is_less():
    assert str(Table((), [[Money(123_456)], [Money(0)]])).split() == ["$0.12", "$0.00"]
    assert str(Table((), [[Money(123_456)], [Money(900)]])).split() == ["$0.1235", "$0.0009"]


@given(st.text("ab翻 ", min_size=1, max_size=100))
def test_kept_columns_stay_whole_at_80_columns(label):
    when = Styled("2026-03-01 09:30:00", short="Mar 01 09:30")
    row = (when, label + "x" * 60, Money(10**6, False), "1h2m3s")
    times = ("created", "time")
    table = Table(("created", "run", "own", "time"), [row], optional=("own", *times), keep=times)
    text = drawn(table, 80)
    assert "Mar 01 09:30" in text and "1h2m3s" in text
    assert all(cell_len(line) <= 80 for line in text.splitlines())
