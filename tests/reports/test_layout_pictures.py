import json
import re
import shutil
import subprocess
import sys
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import zeroulp
from zeroulp.reports.layouts.catalogue import catalogue
from zeroulp.reports.layouts.from_layout import formulas
from zeroulp.reports.layouts.scene import figures
from zeroulp.reports.palette import COLOURS, INK
from zeroulp.simulator import (
    Descriptor,
    Layout,
    Rearrangement,
    pack_nibbles,
    simt_attention,
    swizzle,
    v5_schedule,
    wgmma_accumulator,
)

ACCUMULATOR = "wgmma.m64n128k32.acc"
SVG = "{http://www.w3.org/2000/svg}"


def centre(scene, row, column):
    """The pixel in the middle of a cell of the first grid."""
    band = next(band for band in scene.bands if column < band.first_column + band.columns)
    x = band.x + (column - band.first_column) * band.cell_width + band.cell_width // 2
    return x, band.y + row * band.cell_height + band.cell_height // 2


@pytest.mark.parametrize("name", catalogue())
def test_every_layout_prints_and_draws(name):
    picture = zeroulp.layout(name)
    lines, svg = str(picture).splitlines(), picture._repr_svg_()
    assert lines[0] == name
    assert max(map(len, lines)) <= 110
    assert len(svg) < 50_000
    assert int(ElementTree.fromstring(svg).get("width")) < 1450


@pytest.mark.parametrize("n", [8, 128, 256])
def test_svg_and_png_show_the_right_lane_and_warp(n, tmp_path):
    picture = zeroulp.layout(f"wgmma.m64n{n}k32.acc")
    picture.save(tmp_path / "a.svg")
    picture.save(tmp_path / "a.png", mark=(1, 6))
    root = ElementTree.parse(tmp_path / "a.svg").getroot()
    rows = {f"#{group.get('id')}": group for group in root.find(f"{SVG}defs")}
    texts = [
        (int(text.get("x")), int(use.get("y")), text.text)
        for use in root.iter(f"{SVG}use")
        for text in rows[use.get("{http://www.w3.org/1999/xlink}href")].iter(f"{SVG}text")
    ]
    with Image.open(tmp_path / "a.png") as image:
        for row, column in (3, 2), (25, n - 3), (63, n - 1):
            warp, lane, _ = wgmma_accumulator(n).inverse(row, column)
            x, y = centre(picture._scene(), row, column)
            _, nearest = min((abs(left - x), text) for left, base, text in texts if 0 < base - y < 8)
            assert int(re.search(r"\d+", nearest)[0]) == lane
            x, y = centre(picture._scene((1, 6)), row, column)
            colour = "#" + bytes(image.getpixel((x, y + 6))).hex()
            assert colour == (INK if (warp, lane) == (1, 6) else COLOURS[warp])


@pytest.mark.parametrize(
    "layout", [wgmma_accumulator(24), simt_attention(192), Rearrangement(k_groups=2).writes], ids=str
)
def test_formulas_give_the_table(layout):
    index = np.indices([size for _, size in layout.source])
    scope = dict(zip(dict(layout.source), index, strict=True))
    exec("\n".join(formulas(layout)), scope)
    np.testing.assert_array_equal([scope[axis] for axis, _ in layout.target], layout.table())


def test_an_xor_gets_no_formula():
    assert formulas(swizzle(128)) == []


def test_both_directions_on_the_command_line(cli):
    assert (
        cli("layout", ACCUMULATOR, "--at", "25,13").out == "warp 1, lane 6, register 7, row 25, column 13\n"
    )
    held = cli("layout", "attention.simt", "--thread", "2,9", "--json").json["thread"]
    assert len(held) == 64
    for entry in held:
        assert simt_attention()(2, 9, entry["step"], entry["element"]) == (entry["token"], entry["dimension"])
    assert "row 1, column 0," in cli("layout", "smem.swizzle128", "--holder", "144").out
    assert len(cli("layout", ACCUMULATOR, "--thread", "1,6").out.splitlines()) == 2 + 64


def test_a_shared_cell_names_every_owner(cli):
    want = "warp 1, lane 4–7, value 1, row 25, column 0–95\n"
    assert cli("layout", "scaled_gmma.frag_u", "--at", "25,70").out == want
    for column, value in (31, 0), (32, 1):
        owners = zeroulp.layout("scaled_gmma.frag_v").at(63, column)
        assert len({(owner["warp"], owner["lane"]) for owner in owners}) == 128
        assert {owner["value"] for owner in owners} == {value}
    assert [owner["warp"] for owner in zeroulp.layout("epilogue.writes", k_groups=2).at(0, 32)] == [1, 5]


def test_descriptor_steps_reach_the_swizzled_bytes():
    entries = zeroulp.layout("scaled_gmma.descriptor_a", tile_m=128).held_by(1, 2)
    offsets = [128 * entry["stored row"] + entry["stored byte"] for entry in entries]
    assert offsets == Descriptor(8192 + 64, 128, 1024).addresses(64).ravel().tolist()
    assert offsets == [swizzle(128, 128)(entry["row"], entry["k"])[0] for entry in entries]


@pytest.mark.parametrize("order", ["low_first", "high_first", "halves", "interleaved"])
def test_nibbles_are_where_packing_puts_them(order):
    codes = np.random.default_rng(0).integers(0, 16, 64, np.uint8)
    picture, packed = zeroulp.layout(f"nibbles.{order}", elements=64), pack_nibbles(codes, order)
    for element, code in enumerate(codes):
        (place,) = picture.held_by(element)
        assert packed[place["byte"]] >> 4 * place["nibble"] & 15 == code


def test_tile_order_follows_the_scheduler_through_groups():
    problem = {"m": 700, "n": 480, "offsets": [0, 130, 130, 700], "multicast_a": 2, "multicast_b": 2}
    schedule = v5_schedule(**problem, swizzle=2)
    picture = zeroulp.layout("schedule.v5", **problem)
    for row, column in np.ndindex(7, 5):
        (owner,) = picture.at(row, column)
        at = owner["ticket"], owner["block"]
        assert (schedule.group[at], schedule.row[at]) == ((0, 128 * row) if row < 2 else (2, 128 * (row - 2)))
        assert schedule.column[at] == 96 * column


@pytest.mark.parametrize("width", [32, 64, 128])
def test_a_swizzle_does_what_its_note_says(width):
    picture, scope = zeroulp.layout(f"smem.swizzle{width}"), {"offset": np.arange(16 * width)}
    exec(next(note for note in picture.notes if "^=" in note).partition(". ")[0], scope)
    np.testing.assert_array_equal(scope["offset"], swizzle(width, 16).table()[0].ravel())
    np.testing.assert_array_equal(scope["offset"], picture.grids[0].values["offset"])
    assert "conflict-free" in str(picture)


@pytest.mark.parametrize(
    ("settings", "ways"),
    [
        ([], 8),
        (["padding_bytes=16"], 1),
        (["columns=128", "swizzle=3,4,4"], 1),
        (["rows=32", "columns=32", "element_bytes=4", "access=ld4"], 32),
        (["rows=32", "columns=32", "element_bytes=4", "access=ld4", "swizzle=5,2,5"], 1),
        (["access=ld8", "along=row"], 1),
        (["access=stmatrix.x4.trans"], 8),
        (["access=stmatrix.sync.aligned.m8n8.x2.trans.shared.b16", "swizzle=128"], 1),
        (["rows=32", "access=st2"], 32),
        (["rows=32", "access=st4", "active=0-3,9"], 5),
        (["access=st4", "addresses=0,128,-," + "4," * 29], 2),
        (["access=ldmatrix.x1", "addresses=0,128,256,16,32,48,64,80"], 3),
    ],
    ids=str,
)
def test_users_choose_the_tile_and_the_load(cli, settings, ways):
    done = cli("layout", "smem.plain", "-o", "a.svg", "--json", *(f"--set={text}" for text in settings))
    assert (done.json["conflicts"]["ways"], done.json["file"]) == (ways, "a.svg")


def test_a_users_layout_is_drawn_and_its_names_stay_text(tmp_path):
    name = '</script><img src=x>&"\x1b'
    layout = Layout(name, ((name, 4), ("row", 2)), (("row", 2), ("column", 4)), lambda a, b: (b, a ^ b))
    picture = zeroulp.layout(layout)
    assert picture.at(1, 2) == [{f"source {name}": 3, "source row": 1, "row": 1, "column": 2}]
    assert "\x1b" not in str(picture)
    assert name[:-1] in "".join(ElementTree.fromstring(picture._repr_svg_()).itertext())
    picture.save(tmp_path / "a.html")
    assert "<img" not in (tmp_path / "a.html").read_text()
    assert zeroulp.layout(swizzle(64)).at(2, 0) == [{"row": 2, "byte": 0, "offset": 144}]
    with pytest.raises(zeroulp.InputError, match="from 0 to 3"):
        zeroulp.layout(Layout("mine", (("lane", 4),), (("slot", 4),), lambda lane: (lane + 1,)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("smem.swizle128", "did you mean smem.swizzle128"),
        ("wgmma.m64n100k32.acc", "in steps of 8"),
        ("-o a.svg", "give a layout's name"),
        ("smem.plain -o a.pdf", ".svg, .png or .html"),
        ("smem.plain --at 16,0 -o a.svg", "row (0 to 15), column (0 to 63)"),
        ("smem.plain --at x", "whole numbers"),
        ("mma.m16n8k16.a --thread 32", "lane (0 to 31)"),
        ("smem.plain --set pad=4", "it takes rows"),
        ("smem.plain --set rows=x", "must be a whole number"),
        ("smem.plain --set rows=100000", "1 to 65,536 entries"),
        ("smem.plain --set rows=1", "give more rows"),
        ("smem.plain --set padding_bytes=4", "needs multiples of 16"),
        ("smem.plain --set swizzle=48", "0, 32, 64 or 128"),
        ("smem.plain --set swizzle=5,2,5", "breaks up the 16 bytes"),
        ("attention.pages --set page_table=3", "must be a list"),
        ("schedule.v5 --set tile_m=0", "start at 1"),
        ("smem.plain --set active=0-7", "the whole warp takes part"),
        ("smem.plain --set access=st4 --set active=30-32", "lanes from 0 to 31"),
        ("smem.plain --set access=st4 --set active=0xff", "such as 0,2,8-15"),
        ("mma.m16n8k12.a", "it has m8n8k4"),
        ("mma.m16n8k4.f16.a", "takes tf32, f64, not f16"),
        ("mma.sp.m16n8k32.a", "give a dense shape"),
        ("wgmma.m64n64k16.b", "stays in shared memory"),
        ("wgmma.m64n40k32.s8.acc", "a multiple of 16"),
    ],
)
def test_bad_input_is_refused_in_a_line(cli, tmp_path, arguments, message):
    done = cli("layout", *arguments.split())
    assert (done.code, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert message in done.err
    assert not list(tmp_path.iterdir())


def test_scales_lie_in_tiles_of_128_by_4(cli):
    assert cli("layout", "scales.128x4", "--at", "33,5").out == "row 33, column 5, offset 533\n"
    picture = zeroulp.layout("scales.128x4", rows=130, columns=9)
    scope = dict(picture.grids[0].values)
    exec(picture.notes[1], scope)
    np.testing.assert_array_equal(scope["offset"], picture.grids[0].values["offset"])
    assert picture.held_by(3 * 512 + 16) == [{"row": 129, "column": 0, "offset": 3 * 512 + 16}]
    assert picture.held_by(2 * 512 + 1) == []  # padding


def test_the_list_names_what_can_be_drawn(cli):
    names = [item["name"] for item in cli("layout", "--json").json["layouts"]]
    assert {ACCUMULATOR, "smem.swizzle128", "attention.simt"} <= set(names)
    assert [line.split()[0] for line in cli("layout").out.splitlines()] == names


def test_drawing_loads_neither_matplotlib_nor_numba(tmp_path):
    code = "import sys, zeroulp; zeroulp.layout('smem.plain').save(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.png"], text=True)
    assert not {"matplotlib", "numba"} & set(loaded.split())


def seen_in_browser(picture, folder, script, body_width="auto"):
    """What the script leaves in `seen`."""
    picture.save(page := folder / "a.html")
    user = f"""<script>
      const seen = [];
      document.body.style.width = "{body_width}";
      {script}
      document.title = JSON.stringify(seen);
    </script>"""
    page.write_text(page.read_text() + user)
    flags = ["headless", "no-sandbox", "no-first-run", "dump-dom", f"user-data-dir={folder / 'profile'}"]
    flags += [f"disable-{x}" for x in ("gpu", "quic", "background-networking", "component-update", "sync")]
    command = ["chromium", *(f"--{flag}" for flag in flags), page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(unescape(re.search("<title>(.*?)</title>", dom)[1]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_answers_in_a_browser(tmp_path):
    picture = zeroulp.layout(ACCUMULATOR)
    x, y = centre(figures(picture.grids, ())[0], 25, 13)
    script = f"""
      const corner = svgs[0].getBoundingClientRect();
      const look = () => seen.push([answer.textContent, overlays[0].getAttribute("d").split("M").length - 1]);
      const place = {{clientX: corner.x + {x}, clientY: corner.y + {y}}};
      svgs[0].dispatchEvent(new PointerEvent("pointermove", place));
      look();
      [fields[0].value, fields[1].value] = [3, 31];
      fields[1].dispatchEvent(new Event("input"));
      look();"""
    hover, asked = seen_in_browser(picture, tmp_path, script)
    assert hover == ["warp 1, lane 6, register 7, row 25, column 13", 64]
    assert asked[0].startswith("warp 3, lane 31, register 0–63, row 55,63, column 6–7,14–15")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_pages_text_wraps_on_a_phone(tmp_path):
    picture = zeroulp.layout("((_8,_2),(_8,_2,_2,_2),(_1,_1)):((_64,_512),(_1,_8,_16,_32),(_0,_0))")
    script = """
      for (const x of document.querySelectorAll("header, main, h1, p, figcaption"))
        seen.push([x.textContent, x.getBoundingClientRect().left + x.scrollWidth]);"""
    seen = dict(seen_in_browser(picture, tmp_path, script, "320px"))
    assert {picture.name, *picture.notes} <= seen.keys()
    assert max(seen.values()) <= 320
