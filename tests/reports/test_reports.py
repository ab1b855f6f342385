import io
import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

import zeroulp
from zeroulp.conformance.compare import compare
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.results import Cause, Document, Result
from zeroulp.conformance.results_file import read_results, to_json
from zeroulp.conformance.suites import all_cases
from zeroulp.reports import folder, plots
from zeroulp.reports.text import describe, provenance, shell_command
from zeroulp.simulator.formats import bits

MODEL = "lmdeploy.gemm_fp8"
HOSTILE = r"""<script>top.ran=1</script><img src=x onerror="top.ran=1"> $\bad{$ '""" + "w" * 200


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def failing(path="c.safetensors", **options):
    """Writes a small capture with one wrong element."""
    x = np.linspace(1, 2, 12, dtype=np.float32).reshape(3, 4)
    out = zeroulp.predict("convert", x=x, out_dtype="bf16")
    bits(out)[1, 2] += 1
    zeroulp.capture(path, "convert", x=x, out=out, **options)
    return path


def files(path):
    return {file.relative_to(path).as_posix() for file in Path(path).rglob("[!.]*") if file.is_file()}


def compared(got, want):
    return compare(Result("", "", "error", "capture"), {"out": got}, {"out": want})


def test_a_failing_page_stands_alone_and_keeps_users_text_as_text(cli, fp8):
    out, text = zeroulp.predict(MODEL, **fp8), "<script>alert(1)</script> [red]\x1b[2J\0"
    bits(out)[2, 7] = 0x7FC0
    zeroulp.capture("<u>&.safetensors", MODEL, **fp8, out=out, source=text, gpu=text)
    done, page = cli("check", ".", "--out", "report"), Page("report/index.html")
    assert r"[red]\x1b[2J" in done.out
    assert "<script>alert(1)</script>" in page.text
    assert not {"script", "u"} & {tag for tag, _ in page.tags}
    links = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")
    ]
    assert all(link.startswith("data:") for link in links)
    drawn = ["u-out-mismatch_map", "u-out-ulp_histogram", "u-float64_error", "u-error_budget"]
    assert files("report/plots") == {f"{name}.png" for name in drawn}
    studies = 2
    assert [attributes.get("role") for _, attributes in page.tags].count("img") == len(drawn) + studies
    assert re.search(
        r"(?s)Bits differ in 1 of 1 case.*NaN where none is due: 1.*out\[2, 7\]nan0x7fc0.*an estimate",
        page.text,
    )
    assert (
        ElementTree.parse("report/junit.xml").find(".//testcase[failure]").get("name") == "<u>&.safetensors"
    )


def test_mismatches_are_counted_and_placed():
    want = np.ones((1000, 600), np.float32)
    got = want.copy()
    bits(got)[999, 599] += 5
    bits(got)[0, :2] -= 1
    bits(got)[500, 0] += 257
    (tensor,) = compared(got, want).tensors
    assert {label: n for label, n in tensor.ulp_histogram.items() if n} == {"1": 2, "5–8": 1, ">256": 1}
    assert (tensor.map.cell, tensor.map.cells) == ([8, 8], [[0, 0, 2], [62, 0, 1], [124, 74, 1]])


def test_special_values_are_counted_apart():
    inf, nan = np.inf, np.nan
    pairs = {"zero_sign": (-0.0, 0), "unexpected_infinity": (inf, 65504), "missing_infinity": (1, -inf)}
    pairs |= {"infinity_sign": (inf, -inf), "unexpected_nan": (nan, inf), "missing_nan": (0, nan)}
    pairs |= {"nan_bits": (nan, -nan)}
    got, want = np.float16(list(pairs.values())).repeat(range(1, 8), axis=0).T.copy()
    (tensor,) = compared(got, want).tensors
    assert tensor.special == dict(zip(pairs, range(1, 8), strict=True))
    assert {label: n for label, n in tensor.ulp_histogram.items() if n} == {"±0": 1, "∞": 9, "NaN": 18}


def test_place_and_causes_come_first():
    result = compared(np.float32([1]), np.float32([2]))
    causes = [Cause("a", "A", True), Cause("b", "B", True, legal=True), Cause("c", "C", False, legal=True)]
    result = replace(result, place=["P"], causes=causes, first=[replace(result.first[0], where="lane 3")])
    lines = describe(result)
    assert lines[1:5] == ["place: P", "cause: A", "legal difference: B", "hint: C"]
    assert lines[5].endswith("lane 3")


@pytest.mark.parametrize("at", [(0, 0), (2047, 2048), (4095, 4095)])
def test_one_bad_element_in_16_million_is_visible_among_tile_lines(at):
    want = np.zeros((4096, 4096), np.uint8)
    got = want.copy()
    got[at] = 1
    where = compared(got, want).tensors[0].map
    lined, plain = (imread(io.BytesIO(plots.mismatch_map(replace(where, tile=t)))) for t in ([128, 64], None))
    below_legend = lined[34:]
    assert (below_legend[..., 2] - below_legend[..., 0] > 0.4).sum() >= 4
    assert (lined[100:200, 200:300] < plain[100:200, 200:300]).any()


def test_a_failing_case_gives_its_command_and_a_capture_with_the_same_mismatches(cli):
    case = next(case for case in all_cases() if case.name == "split_k/blocked")  # part of another's name
    seen = Recordings().observe(case)
    bits(seen.outputs["out"])[1, 2:5] ^= 2
    Recordings(Path("my recordings")).save(case, seen)
    flags = "--device", "recorded", "--recordings", "my recordings", "--json"
    failed, missing = cli("run", "-k", "split_k/blocked", *flags).json["results"]
    assert (failed["mismatches"], missing["status"], missing["capture"]) == (3, "not run", "")
    (again,) = cli(*shlex.split(failed["command"])[1:], "--json").json["results"]
    (saved,) = cli("check", Path("zeroulp-report", failed["capture"]), "--json").json["results"]
    assert failed == again
    assert [(x["index"], x["got"], x["want"]) for x in saved["first"]] == [
        (x["index"], x["got"], x["want"]) for x in failed["first"]
    ]
    assert failed["command"] in ElementTree.parse("zeroulp-report/junit.xml").find(".//failure").text


def test_a_saved_capture_holds_the_flags(cli):
    x = np.float32([1000])
    zeroulp.capture("-c.safetensors", "convert", x=x, out=zeroulp.predict("convert", x=x, out_dtype="e4m3"))
    (result,) = cli("check", ".", "--set", "saturate=false", "--out", "r", "--json").json["results"]
    assert result["command"] == "zeroulp check ./-c.safetensors --set saturate=false"
    assert cli("check", "r", "--json").json["results"][0]["first"] == result["first"] != []


def test_a_huge_capture_is_not_copied(cli, monkeypatch):
    monkeypatch.setattr(folder, "MAX_COPY_BYTES", 10)
    assert "reads it where it is" in cli("check", failing(), "--out", "r").out
    assert not os.path.exists("r/captures")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_commands_survive_a_shell():
    words = [HOSTILE, "a b;$(c)`d`", "line\nbreak's \x1b7 é", ""]
    line = shell_command("printf", r"%s\0", *words)
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words


@pytest.mark.parametrize("out", [".", "report"])
def test_checking_twice_leaves_out_the_saved_captures(cli, out):
    failing()
    first, second = (cli("check", ".", "--out", out, "--json").json for _ in range(2))
    assert first["results"] == second["results"]
    assert "Left out: 1 capture" in second["notes"][0]
    assert cli("check", f"{out}/captures", "--out", out).code == 1
    assert files(f"{out}/captures") == {"failed-c.safetensors"}


def test_a_new_report_drops_what_is_stale_and_nothing_else(cli):
    cli("check", failing("old.safetensors"), "--out", "r")
    mine = {"plots/old-out-mismatch_map.png", "plots/new-out-ulp_histogram.png", "captures/mine.safetensors"}
    for name in mine:
        Path("r", name).write_text("mine")
    with open("r/.zeroulp-files", "a") as file:
        file.write(f"{'0' * 64}  captures/mine.safetensors\n")
    cli("check", failing("new.safetensors"), failing("NEW!.safetensors"), "--out", "r")
    assert {name for name in files("r") if Path("r", name).read_bytes() == b"mine"} == mine
    assert {name for name in files("r") if "old" in name} == {
        "plots/old-out-mismatch_map.png",
        "captures/failed-old.safetensors",
    }
    assert files("r/captures") == {f"{name}.safetensors" for name in ("mine", "failed-new", "failed-old")}


@pytest.mark.parametrize("name", ["index.html", "results.json", "junit.xml"])
def test_a_users_file_is_not_overwritten(cli, name):
    Path(name).write_text("{}")
    done = cli("check", failing(), name, "--out", ".")
    assert (done.code, Path(name).read_text(), files(".")) == (2, "{}", {name, "c.safetensors"})
    assert "would be lost" in done.err


def test_report_draws_the_same_again(cli):
    cli("check", failing(), "--out", "r")
    before = {name: Path("r", name).read_bytes() for name in files("r")}
    assert cli("report", "r", "--out", "copy", "--json").json["page"] == str(Path("copy/index.html"))
    shutil.rmtree("r/plots")
    os.remove("r/index.html")
    assert cli("report", "r/results.json").code == 0
    for place in ("r", "copy"):
        assert {name: Path(place, name).read_bytes() for name in files(place)} == before
    shutil.copy("r/results.json", "alone.json")
    assert cli("report", "alone.json").code == 0
    assert "not in this page's folder" in Page("index.html").text


def test_plots_of_passes_are_files_on_request(cli):
    x = np.linspace(1, 2, 12, dtype=np.float32)
    zeroulp.capture("c.safetensors", "convert", x=x, out=zeroulp.predict("convert", x=x, out_dtype="bf16"))
    cli("check", "c.safetensors", "--out", "plain")
    assert files("plain/plots") == set()
    cli("check", "c.safetensors", "--out", "asked", "--plots")
    cli("report", "plain", "--out", "copy", "--plots")
    cli("report", "plain", "--plots")
    assert files("asked/plots") == files("copy/plots") == files("plain/plots") == {"c-float64_error.png"}
    cli("run", "-k", "split_k/blocked_table", "--device", "recorded", "--plots")
    assert {"split_k-blocked_table-error_budget.png", "split_error.png"} < files("zeroulp-report/plots")
    done = cli("check", "c.safetensors", "--plots")
    assert (done.code, "add --out" in done.err) == (2, True)


def test_results_of_the_first_release_open_whole(cli):
    stored = Path(__file__).parents[1] / "data" / "results_1.json"
    document = read_results(stored)[1]
    assert to_json(document) == stored.read_text()
    done = cli("report", stored, "--out", "r")
    assert (done.code, Path("r/results.json").read_bytes()) == (0, stored.read_bytes())
    assert "NaN where none is due" in Page("r/index.html").text


def test_a_name_that_is_not_utf_8_survives_the_results(tmp_path):
    document = Document(results=[Result("\udc80.pt", None, "error", "capture", origin={"\udc81": "\udc82"})])
    folder.ReportFolder(tmp_path).write(document)
    assert read_results(tmp_path / "results.json")[1] == document


def test_report_reads_results_with_older_or_newer_fields(cli):
    document = cli("check", failing(), "--json").json
    (result,) = document["results"]
    del document["studies"], result["place"], result["command"], result["capture"], result["error_budget"]
    del result["first"][0]["where"], result["tensors"][0]["special"], result["tensors"][0]["map"]["tile"]
    result |= {"causes": [{"kind": "guard", "text": "it wrote outside", "proved": True}], "later": 1}
    Path("results.json").write_text(json.dumps(dict(reversed(document.items()))))
    assert cli("report", ".").code == 0
    assert "cause: it wrote outside" in Page("index.html").text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"notes": []', '"notes": [', "not JSON"),
        ('"format": 1', '"form": 1', "not a results file"),
        ('"format": 1', '"format": 2', "update zeroulp"),
        ('"results": [', '"results": [], "x": [', "length >= 1 - at `$.results`"),
        ('"status": "differs"', '"status": "exact"', "an exact result cannot have mismatches"),
        ('"status": "differs"', '"status": ["x"]', "`$.results[0].status`"),
        ('"device"', '"devise"', "missing required field `device`"),
        ('"elements": 12', '"elements": NaN', "`$.results[0].elements`"),
        ('"cell": [1, 1]', '"cell": [0, 1]', ".map.cell[0]`"),
        ("[[1, 2, 1]]", "[[9, 2, 1]]", "do not fit the map"),
        ('"relative_rms": ', '"relative_rms": NaN, "x": ', ".relative_rms`"),
        ('"status": "differs"', '"status": "\\udc80"', "damaged"),
    ],
)
def test_report_refuses_damaged_results(cli, old, new, message):
    Path("results.json").write_text(cli("check", failing(), "--json").out.replace(old, new))
    done = cli("report", "results.json")
    assert (done.code, len(done.err.splitlines()), files(".")) == (2, 1, {"results.json", "c.safetensors"})
    assert message in done.err


def test_a_simulated_kernel_that_was_stopped_is_not_said_to_have_run_on_a_gpu():
    stopped = Result("case", "gemm", "differs", "simulated", message="it broke a rule")
    (sentence,) = provenance([stopped])
    assert sentence.startswith("1 case ran on the CPU, on a simulated GPU;")
