"""The page of a whole run: its order, its size, its plots, and what a browser makes of it."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from zeroulp.conformance.compare import compare
from zeroulp.conformance.results import (
    CacheError,
    Cause,
    Curve,
    Document,
    ErrorBudget,
    ErrorProfile,
    Inspection,
    Result,
    Studies,
)
from zeroulp.conformance.results_file import read_results
from zeroulp.reports import charts, plot_data
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.page import render_page

MARKUP = r"""</script><script>top.ran=1</script><img src=x onerror="top.ran=1"> $\bad{$ '""" + "w" * 200
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FIRST_RELEASE = Path(__file__).parents[1] / "data" / "results_1.json"
STUDIES = Studies(
    [CacheError("f16", [16, 64], [0, 0], [2e-4, 2e-4]), CacheError(MARKUP, [16, 64], [0.1, 0.1], [4e-4, 0])],
    [Curve(128, [512, 1024], [1e-4, 2e-4]), Curve(None, [512, 1024], [4e-4, 8e-4])],
    [Curve(1, [512], [1e-6])],
)


def passing(name):
    profile = ErrorProfile("out", 3400, 0, 100, 1e-3, {str(e): 100 for e in range(-8, 25)})
    budget = ErrorBudget(3400, 0.04, True, 1e-4, 1e-3, None)
    return Result(name, "gemm", "exact", "recorded", 3400, float64_error=profile, error_budget=budget)


def failing(name, shape=(3, 4), at=(1, 2)):
    want = np.ones(shape, np.uint8)
    got = want.copy()
    got[at] = 2
    return compare(replace(passing(name), status="error"), {"out": got}, {"out": want})


def cases(page):
    """Each case's name, whether it is open, and its number of plots."""
    found = re.findall(r'(?s)<details [^>]*?( open)?>.*?"name">(.*?)</span>(.*?)</details>', page)
    return [(name, bool(is_open), body.count('role="img"')) for is_open, name, body in found]


def test_failures_are_first_and_open_and_the_studies_last():
    right, wrong = (Result(x, None, x, "simulated", inspection=Inspection([x])) for x in ("right", "wrong"))
    stale = Result("a/stale", "gemm", "stale", "recorded")
    results = [passing("a/1"), stale, right, passing("b/1"), failing("b/2"), wrong, passing("a/2")]
    page = render_page(Document(results=results, studies=STUDIES), ())
    assert cases(page) == [
        *[("b/2", True, 4), ("wrong", True, 0), ("a/stale", True, 0)],
        *[("right", False, 0), ("a/1", False, 2), ("a/2", False, 2), ("b/1", False, 2)],
    ]
    assert page.rpartition("</details>")[2].count('role="img"') == 3
    assert set(re.findall('href="#(.*?)"', page)) == set(re.findall('id="(suite.*?)"', page)) != set()


def test_a_lone_pass_is_open():
    assert cases(render_page(Document(results=[passing("a")]), ())) == [("a", True, 2)]


def test_500_passes_with_full_histograms_take_under_2_mb():
    results = [passing(f"suite_{i % 12}/case_{i}") for i in range(500)]
    assert len(render_page(Document(results=results, studies=STUDIES), ()).encode()) < 2_000_000


def test_a_run_that_passes_draws_no_file_and_loads_no_matplotlib(tmp_path):
    code = "import sys; from zeroulp.cli import app; app(standalone_mode=False); print(*sys.modules)"
    words = "run", "-k", "split_k/blocked_table", "--device", "recorded", "--out", tmp_path
    loaded = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert "matplotlib" not in loaded.split()
    assert not (tmp_path / "plots").exists()
    assert cases((tmp_path / "index.html").read_text(encoding="utf-8")) == [
        ("split_k/blocked_table", True, 2)
    ]


def test_passes_and_studies_get_files_only_when_asked(tmp_path):
    document = Document(results=[passing("good"), failing("bad")], studies=STUDIES)
    of_failure = {"bad-out-mismatch_map", "bad-out-ulp_histogram", "bad-float64_error", "bad-error_budget"}
    rest = {"good-float64_error", "good-error_budget", "promotion_error", "split_error", "attention_error"}
    for all_plots, names in ((True, of_failure | rest), (False, of_failure)):
        ReportFolder(tmp_path, all_plots).write(document)
        assert {file.stem for file in tmp_path.glob("plots/*.png")} == names


def test_the_page_has_every_plot_of_the_first_releases_results():
    document = read_results(FIRST_RELEASE)[1]
    plots = sum(map(bool, vars(document.studies).values()))
    for result in document.results:
        plots += bool(result.float64_error) + bool(result.error_budget)
        plots += 2 * sum(bool(tensor.map) for tensor in result.tensors)
    assert render_page(document, ()).count('role="img"') == plots > 4


def test_a_histograms_columns_stand_at_their_ticks_and_one_output_shows():
    profile = ErrorProfile("out", 100_001, 0, 0, 1.0, {"-1": 75_000, "4": 25_000, "8": 1})
    svg = ElementTree.fromstring(charts.float64_error(profile))
    columns = np.array(re.findall(r"M(\S+) (\d+)V([\d.]+)h", svg[1].get("d")), float)
    ticks = {text.text: float(text.get("x")) for text in svg.iter("text")}
    assert columns[:, 0].round().tolist() == [ticks["½"], ticks["16"], ticks["256"]]
    most, third, single = columns[:, 1] - columns[:, 2]
    assert (most, single >= 1) == (3 * third, True)


@pytest.mark.parametrize(("at", "corner"), [((0, 0), (0, 0)), ((999, 0), (1, 0)), ((0, 599), (0, 1))])
def test_the_map_colours_and_rings_one_bad_element(at, corner):
    where = failing("", (1000, 600), at).tensors[0].map
    svg = ElementTree.fromstring(charts.mismatch_map(where))
    frame, (ring,) = svg.find("svg"), svg.iter("circle")
    image = Image.open(io.BytesIO(base64.b64decode(frame[0].get("href").partition(",")[2])))
    coloured = np.ptp(np.array(image.convert("RGB")), axis=2) > 100
    assert np.argwhere(coloured).tolist() == [[at[0] // 8, at[1] // 8]]
    for (axis, length), side in zip((("y", "height"), ("x", "width")), corner, strict=True):
        assert (
            round((float(ring.get(f"c{axis}")) - float(frame.get(axis))) / float(frame.get(length))) == side
        )


@pytest.mark.parametrize("value", [0, 5e-324, 1, sys.float_info.max])
def test_any_error_that_a_results_file_may_hold_can_be_drawn(value):
    study = plot_data.attention_study([CacheError("u4", [0, 16], [value] * 2, [value] * 2)])
    for svg in (
        charts.study(study, ""),
        charts.error_budget(ErrorBudget(1, value, True, value, value, value)),
    ):
        assert not re.search(r"\b(nan|inf)\b", svg)
        assert ElementTree.fromstring(svg).tag == "svg"


# A headless window cannot be as narrow as a phone, but a frame can. A sandbox turns a frame's scripts off.
PROBE = """
const look = frame => {
  const page = frame.document, root = page.documentElement, form = page.querySelector("form");
  const shown = query => [...page.querySelectorAll(query)].filter(x => x.checkVisibility());
  const filtered = ([words, status]) => {
    [form.elements[0].value, form.elements[1].value] = [words, status];
    form.elements[0].dispatchEvent(new Event("input", {bubbles: true}));
    return shown(".name").map(x => x.textContent.slice(0, 12));
  };
  const seen = {width: frame.innerWidth, has_filter: form.checkVisibility(), plots: [shown("figure").length]};
  const queries = [[" FP8  b ", ""], ["", "differs"], ["fp8", "exact"], ["<img", ""], [".*", ""], ["", ""]];
  seen.filtered = queries.map(filtered);
  for (const summary of page.querySelectorAll(":not([open]) > summary")) summary.click();
  seen.plots.push(shown("figure").length);
  seen.sideways = root.scrollWidth - root.clientWidth;
  const requests = frame.performance.getEntriesByType("resource");
  seen.foreign = [Boolean(top.ran), page.images.length, requests.length];
  return seen;
};
onload = () => document.body.textContent = JSON.stringify(Array.from(window, look));
"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_page_in_a_browser_wide_and_narrow_with_and_without_scripts(tmp_path):
    odd = failing(MARKUP)
    odd = replace(
        odd,
        **dict.fromkeys(("model", "about", "command", "capture"), MARKUP),
        place=[MARKUP],
        causes=[Cause("", MARKUP, True)],
        origin={"gpu": MARKUP, "source": MARKUP},
        first=[replace(odd.first[0], where=MARKUP)],
        tensors=[replace(odd.tensors[0], tensor=MARKUP, ulp_histogram={MARKUP: 1, r"$\bad{$": 1})],
    )
    results = [passing("fp8/a"), passing("fp8/b"), failing("Fp8/big"), passing("int8/b"), odd]
    page = ReportFolder(tmp_path).write(Document(results=results, studies=STUDIES)).read_text("utf-8")
    settings = [(width, has_scripts) for width in (1280, 320) for has_scripts in (True, False)]
    frames = [
        f'<iframe width="{width}" {"" if has_scripts else "sandbox=allow-same-origin"} '
        f'srcdoc="{html.escape(page)}"></iframe>'
        for width, has_scripts in settings
    ]
    harness = tmp_path / "frames.html"
    harness.write_text(f'<meta charset="utf-8"><script>{PROBE}</script>{"".join(frames)}', encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"  # Chromium does not start as root otherwise
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", harness.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout)[1]))

    every = ["Fp8/big", MARKUP[:12], "fp8/a", "fp8/b", "int8/b"]
    filtered = [["Fp8/big", "fp8/b"], every[:2], ["fp8/a", "fp8/b"], [MARKUP[:12]], [], every]
    assert seen == [
        {
            "width": width,
            "has_filter": has_scripts,
            "filtered": filtered if has_scripts else [every] * len(filtered),
            "plots": [2 * 4 + 3, 2 * 4 + 3 + 3 * 2],
            "sideways": 0,
            "foreign": [False, 0, 0],
        }
        for width, has_scripts in settings
    ]
