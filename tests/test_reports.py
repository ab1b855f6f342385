import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import zeroulp
from zeroulp.conformance.compare import compare, error_profile
from zeroulp.conformance.results import Result
from zeroulp.simulator.formats import bits

MODEL = "lmdeploy.gemm_fp8"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_failing_page_stands_alone_and_keeps_users_text_as_text(cli, fp8):
    out, text = zeroulp.predict(MODEL, **fp8), "<script>alert(1)</script> [red]\x1b[2J\0"
    bits(out)[2, 7] = 0x7FC0
    zeroulp.capture("<b>&.safetensors", MODEL, **fp8, out=out, source=text, gpu=text)
    done, page = cli("check", ".", "--out", "report"), Page("report/index.html")
    assert r"[red]\x1b[2J" in done.out
    assert "<script>alert(1)</script>" in page.text
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    links = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")
    ]
    assert all(link.startswith("data:") for link in links)
    assert [attributes["alt"].split()[0] for tag, attributes in page.tags if tag == "img"] == [
        "Histogram",
        "Map",
        "Histogram",
    ]
    assert re.search(
        r"(?s)Bits differ in 1 of 1 case.*Where the outputs came from.*out\[2, 7\]nan0x7fc0", page.text
    )
    assert (
        ElementTree.parse("report/junit.xml").find(".//testcase[failure]").get("name") == "<b>&.safetensors"
    )


def test_mismatches_are_counted_and_placed():
    want = np.ones((1000, 600), np.float32)
    got = want.copy()
    bits(got)[999, 599] += 5
    bits(got)[0, :2] -= 1
    got[500, 0], want[0, 9], got[0, 9] = np.nan, 0.0, -0.0
    (tensor,) = compare(Result("", "", "error", "capture"), {"out": got}, {"out": want}).tensors
    assert {label: n for label, n in tensor.ulp_histogram.items() if n} == {
        "±0": 1,
        "1": 2,
        "5–8": 1,
        "NaN": 1,
    }
    assert (tensor.map.cell, tensor.map.cells) == ([8, 5], [[0, 0, 2], [0, 1, 1], [62, 0, 1], [124, 119, 1]])


def test_the_error_against_float64_is_in_ulps_of_the_output():
    profile = error_profile(
        "out", np.float16([1, 1, 1, np.inf]), np.array([1, 1 + 2.0**-12, 1 + 3 * 2.0**-10, 1])
    )
    assert (profile.equal, profile.not_finite, profile.histogram) == (1, 1, {"-2": 1, "1": 1})
