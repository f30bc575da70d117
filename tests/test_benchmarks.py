"""The arithmetic behind the published figures, and that the pages show what is stored."""

import pytest

from benchmarks import pages
from benchmarks.pace import Pace, Pause
from benchmarks.speed_tables import levelled


def test_pauses_are_not_counted_and_only_nearby_ones_give_the_rate():
    pace = Pace()
    pace.pauses = [Pause(0, 1, 999), Pause(9.5, 10.5, 100), Pause(14, 15, 200), Pause(30, 31, 999)]
    assert pace.figures(850, (10, 20)) == {"tokens_per_second": 100, "matmul_rate": 150}


def test_runs_are_compared_at_one_speed_of_the_machine():
    runs = [{"tokens_per_second": 50, "matmul_rate": 1}, {"tokens_per_second": 150, "matmul_rate": 3}, {"failed": "x"}]
    assert [run["speed"] for run in levelled(runs)[0]] == [100, 100, 0]


@pytest.mark.parametrize("page", sorted(pages.DOCS.glob("*.md")), ids=lambda page: page.name)
def test_a_page_shows_the_stored_results(page):
    assert pages.filled(page.read_text()) == page.read_text()
