"""bench/growth, at sizes too small for its figures to mean anything."""

import json
import sys
from pathlib import Path

import pytest

from harness import run

BENCH = Path(__file__).parents[1] / "bench"

pytestmark = [pytest.mark.once, pytest.mark.unsanitized]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("piles, count", [
    ("pending depth links writers tasks barriers packs", 7),
    pytest.param("", 18, marks=pytest.mark.slow)])
def test_every_call_is_measured_at_both_sizes(build, work, piles, count):
    table = run(BENCH / "growth", "--build", build, "--scale=0.002", "--calls=1", "--rounds=1",
                "--json", work / "samples.json", *piles.split()).stdout
    samples = json.loads((work / "samples.json").read_text())["samples"]
    assert len(samples) == table.count("| fsync directory |") == count
    for costs in samples.values():
        small, large = costs
        assert int(large) == 10 * int(small)
        assert costs[small].keys() == costs[large].keys()
        assert costs[large]["task"][0] > 0


def test_a_cost_that_more_than_doubles_is_marked():
    costs = {10: {"flat": [50e3, 900e3, 50e3], "steep": [50e3], "tiny": [100]},
             100: {"flat": [99e3, 99e3, 900e3], "steep": [101e3], "tiny": [900]}}
    printed = run(sys.executable, "-Bc", f"import sys; sys.path.append({str(BENCH)!r})\n"
                  f"from suite import growth; print(growth.report('pile', {costs}))").stdout
    assert "| steep | 50 | 101 | 2.0 | **grows** |" in printed
    assert printed.endswith("['steep']\n")
