"""Each kind of file, read back bit for bit, and damaged at random."""

import io
import json
import os
import pickle
import random
import shutil
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zeroulp import InputError
from zeroulp.conformance.dumps.readers import nesting, pickles
from zeroulp.conformance.dumps.readers.kinds import read_file
from zeroulp.conformance.dumps.readers.raw import RawLayout
from zeroulp.conformance.dumps.readers.tensor_files import serialise
from zeroulp.simulator.formats import BF16, E4M3, E5M2, E8M0, FORMATS, bits
from zeroulp.simulator.models.codes import as_format

PT = Path(__file__).parents[2] / "data" / "pt"
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
DTYPES = [fmt.dtype for fmt in FORMATS.values() if fmt.width_bits >= 8] + [*map(np.dtype, ("i1", "i8", "f8"))]
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@st.composite
def arrays(draw, min_axes=0):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0, 5), min_size=min_axes, max_size=4))
    data = random.Random(draw(st.integers(0, 99))).randbytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape, order=draw(st.sampled_from("CF")))


def read(path, content, name=None, layout=None):
    path.write_bytes(content)
    return read_file(path, layout).entries[name or path.stem]()


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def safetensors_header(**entries):
    header, end = {}, 0
    for name, (kind, shape, size) in entries.items():
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def npy_header(shape, description="|u1"):
    header = {"descr": description, "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


def pt_view(storage, offset, shape, strides, order="little"):
    """A file as PyTorch writes it, of a float32 view that PyTorch might refuse to make."""

    def value(x):
        return pickle.dumps(x, 2)[2:-1]

    reference = b"(" + value("storage") + b"ctorch\nFloatStorage\n" + value("0") + value("cpu") + b"K\0tQ"
    arguments = reference + b"".join(map(value, (offset, tuple(shape), tuple(strides), False, None)))
    record = b"\x80\2ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tR."
    return zipped({"x/data.pkl": record, "x/data/0": storage.tobytes(), "x/byteorder": order})


@with_files
@given(x=arrays(), swap=st.booleans(), save=st.sampled_from([np.save, np.savez, np.savez_compressed]))
def test_numpy_files(tmp_path, same_bits, x, swap, save):
    known = x.dtype.isbuiltin == 1
    stored = x.byteswap().view(x.dtype.newbyteorder()) if swap and known else x
    content = saved(save, stored) if save is np.save else saved(save, x=stored)
    got = read(tmp_path / "x.npy", content)
    assert got.dtype == (x.dtype if known or x.dtype == E5M2.dtype else f"V{x.itemsize}")
    same_bits(got.view(x.dtype), x)


@with_files
@given(x=arrays())
def test_safetensors(tmp_path, same_bits, x):
    same_bits(read(tmp_path / "x.safetensors", serialise({"x": x})), x)


@with_files
@given(x=arrays(2), fortran=st.booleans(), pad=st.integers(0, 3), skip=st.integers(0, 9), big=st.booleans())
def test_raw_files(tmp_path, same_bits, x, fortran, pad, skip, big):
    rows = bits(x).T if fortran else bits(x)
    rows = np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, pad)], constant_values=7)
    text = f"{x.dtype.name}:{'x'.join(map(str, x.shape))}:ld={rows.shape[-1]}:skip={skip}"
    layout = RawLayout.parse(text + ":F" * fortran + ":big" * big)
    content = b"\1" * skip + (rows.byteswap() if big else rows).tobytes()
    same_bits(read(tmp_path / "x.bin", content, layout=layout), x)
    with pytest.raises(InputError, match="its description needs"):
        read(tmp_path / "x.bin", content + b"\0", layout=layout)


@with_files
@given(
    offset=st.integers(0, 30),
    axes=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3),
    order=st.sampled_from(["little", "big"]),
)
def test_views_in_pt_files(tmp_path, offset, axes, order):
    shape, strides = [size for size, _ in axes], [step for _, step in axes]
    content = pt_view(np.arange(40, dtype=">f4" if order == "big" else "<f4"), offset, shape, strides, order)
    want = offset + sum(index * step for index, step in zip(np.indices(shape), strides, strict=True))
    if np.max(want) < 40:
        np.testing.assert_array_equal(read(tmp_path / "x.pt", content), want)
    else:
        with pytest.raises(InputError, match="of a storage of 160"):
            read(tmp_path / "x.pt", content)


@with_files
@given(x=arrays(), protocol=st.integers(2, 5))
def test_numpy_arrays_in_pt_files(tmp_path, same_bits, x, protocol):
    content = zipped({"x/data.pkl": pickle.dumps({"outer": {"x": x}}, protocol)})
    same_bits(read(tmp_path / "x.pt", content, "outer.x"), x)


@given(
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(st.text(), x),
        max_leaves=12,
    ),
    protocol=st.integers(0, 5),
)
def test_plain_pickles(value, protocol):
    assert pickles.read_pickle(io.BytesIO(pickle.dumps(value, protocol))) == value


@pytest.mark.parametrize("name", ["zip.pt", "old.pt", "protocol5.pt"])
def test_files_that_pytorch_wrote(name, same_bits):
    entries = read_file(PT / name).entries
    wanted = {
        "bf16": GRID.astype(BF16.dtype),
        "views.transposed": GRID.T,
        "views.corner": GRID[1:3, 2::2],
        "views.expanded": GRID[[2, 2, 2]],
        "views.padded": GRID.reshape(3, 8)[:, :5].T,
        "views.empty": GRID[4:],
        "views.scalar": GRID[3, 1, ...],
        "views.negated": -GRID,
        "parameter": GRID.astype(np.float16),
        "state.weight": GRID[:2, :3],
        "module._parameters.bias": GRID[0, :2],
        "list.0": GRID.astype(np.int64),
        "list.1": GRID.astype(np.int8),
        "e4m3": (GRID / 8).astype(E4M3.dtype)[1:].T,
        "e8m0": np.float32([0.5, 4]).astype(E8M0.dtype),
        "numpy.fortran": GRID,
        "numpy.number": np.array(0.5, np.float32),
        "plain.float": np.array(0.3),
        "plain.flag": np.array(True),
        "plain.lengths": np.array([3, 1]),
    }
    for key, want in wanted.items():
        same_bits(entries[key](), want)
    assert entries["views.padded"]().strides == (4, 32)
    assert as_format("x", entries["fp4"](), "e2m1").tolist() == [[0.5, 1, 6, -6]]
    assert (entries["plain.dtype"](), "plain.none" in entries) == ("bfloat16", False)
    with pytest.raises(InputError):
        entries["odd.complex"]()


@pytest.mark.parametrize("name", ["nested.pt", "nested0.pkl", "nested2.pkl", "nested5.pkl", "nested.npy"])
def test_tuples_views_and_subclasses_that_pytorch_wrote(name, same_bits):
    entries = dict(read_file(PT / name).entries)
    wanted = {
        "pair.0": GRID.T,
        "pair.1": (GRID / 8).astype(E4M3.dtype)[1:],
        "max.0": GRID[3],
        "max.1": np.full(6, 3),
        **{
            f"negated.{kind}": (-GRID.T).astype(kind)
            for kind in ("bfloat16", "float16", "float64", "int8", "float8_e4m3fn", "float8_e5m2fnuz")
        },
        "negated.uint8": (-GRID.T).astype(np.int8).view(np.uint8),
        "imaginary": -GRID,
        "tagged": GRID,
        "quantised.codes": GRID.astype(np.int8),
        "quantised.scale": GRID[0],
        "with_scale": GRID,
        "with_scale.scale": np.array(0.5),
        "state.weight": GRID[:2, :3],
        "state.bias": GRID[0, :2],
        "size": np.array([4, 6]),
    }
    assert entries["negated.bfloat16"]().strides == (2, 12)
    for key, want in wanted.items():
        same_bits(entries.pop(key)(), want)
    assert entries.pop("device")() == "cpu"
    for key, cause in (("quantised", "tensor subclass __main__.Quantised"), ("negated.bool", "negated view")):
        with pytest.raises(InputError, match=cause):
            entries.pop(key)()
    assert not entries


@with_files
@given(x=arrays(), protocol=st.integers(0, 5), suffix=st.sampled_from([".pkl", ".pickle", ".pt", ""]))
def test_arrays_in_plain_pickles(tmp_path, same_bits, x, protocol, suffix):
    x = np.moveaxis(x, 0, -1) if x.ndim else x
    same_bits(read(tmp_path / f"x{suffix if protocol > 1 else '.pkl'}", pickle.dumps(x, protocol)), x)


Pair = namedtuple("Pair", "first second")


class Notes(list):
    pass


@dataclass(slots=True)
class Slots:
    value: float


def pickled_in_npz(content):
    return saved(np.savez_compressed, **{key: np.array({"v": value}) for key, value in content.items()})


@pytest.mark.parametrize(
    "write", [*(partial(pickle.dumps, protocol=n) for n in (2, 5)), partial(saved, np.save), pickled_in_npz]
)
def test_no_number_is_dropped(tmp_path, write):
    notes, ordered, shared = Notes([1, "text"]), OrderedDict(x=2), {"x": 3}
    notes.more, ordered.more = 4, 5
    content = {
        "with attributes": [notes, ordered],
        "shared": [shared, shared],
        "mixed": [6, np.float32(7), None, {"x": 8}],
        "keys": {1: 9, "1": 10, (1,): 11, "a.b": 12, "a": {"b": 13}},
        "collections": [deque([14]), defaultdict(list, x=15), Counter(x=16), {17}, frozenset([18])],
        "objects": [Pair(19, np.array(20)), SimpleNamespace(x=21), Slots(22)],
        "object arrays": [np.array([[23], [24]], object), np.array([25, {"x": 26}])],
        "nothing": [None, [], (), {}, set(), OrderedDict(), np.dtype("f2"), np.float16, Path("a")],
    }
    (path := tmp_path / "x.pkl").write_bytes(write(content))
    values = [entry() for entry in read_file(path).entries.values()]
    assert sorted(n for x in values if x.dtype.kind != "U" for n in x.flat) == sorted([3, *range(1, 27)])
    assert [x for x in values if x.dtype.kind == "U"] == ["text", "float16", "float16", "a"]


def test_every_pickle_of_a_file_and_every_member_of_an_archive_is_listed(tmp_path):
    (path := tmp_path / "x.pkl").write_bytes(pickle.dumps({"a": 1}) + pickle.dumps({"a": 2}))
    assert {name: entry() for name, entry in read_file(path).entries.items()} == {"0.a": 1, "1.a": 2}
    members = {"a.npy": saved(np.save, GRID), "bias": b"1", "cut.npy": saved(np.save, {"x": 1})[:-9]}
    assert read(path, zipped(members), "a").shape == GRID.shape
    for name in ("bias", "cut"):
        with pytest.raises(InputError, match="damaged"):
            read_file(path).entries[name]()


@pytest.mark.parametrize("name", ["x.pkl", "x.npy"])
def test_a_pickled_dict_is_a_problem_of_its_own(cli, name):
    a, b = GRID.astype(np.float16), GRID[:3].astype(np.float16)
    for folder, out in (("right", GRID @ GRID[:3].T), ("wrong", -GRID @ GRID[:3].T)):
        Path(folder).mkdir()
        content = {"a": a, "b": b, "out": out}
        Path(folder, name).write_bytes(pickle.dumps(content) if name == "x.pkl" else saved(np.save, content))
    done = cli("check", f"right/{name}", "wrong", "--model", "gemm", "--json")
    assert [result["status"] for result in done.json["results"]] == ["exact", "differs"]


@pytest.mark.parametrize("checkpoint", ["", "pytorch_model.bin.index.json"])
@pytest.mark.parametrize(("layer", "code"), [("up", 0), ("down", 1)])
def test_a_trainers_folder_gives_the_weights(cli, checkpoint, layer, code):
    np.savez("run.npz", a=GRID[:3].astype(np.float16), out=GRID[:3] @ GRID.T)
    flags = "--with", PT / "trainer" / checkpoint, "--map", f"b={layer}.weight", "--model", "gemm"
    assert cli("check", "run.npz", *flags).code == code


@pytest.mark.parametrize("name", ["dump", "dump/model.safetensors.index.json"])
def test_shards_are_one_dump(cli, name):
    shutil.copytree(PT / "trainer", "dump", ignore=shutil.ignore_patterns("pytorch_model*"))
    tensors = {"a": GRID[:3].astype(np.float16), "b": GRID.astype(np.float16), "out": GRID[:3] @ GRID.T}
    for key, x in tensors.items():
        Path(f"dump/{key}-shard.safetensors").write_bytes(serialise({key: x}, {"format": "pt"}))
    index = {"weight_map": {key: f"{key}-shard.safetensors" for key in tensors}}
    Path("dump/model.safetensors.index.json").write_text(json.dumps(index))
    done = cli("check", name, "--model", "gemm", "--json")
    assert (done.code, [result["elements"] for result in done.json["results"]]) == (0, [12])
    assert cli("predict", name, "--model", "gemm", "-o", "want.safetensors").code == 0

    Path("dump/b-shard.safetensors").unlink()
    done = cli("check", name, "--model", "gemm")
    assert done.code == 2
    assert "b: its shard b-shard.safetensors: no such file" in done.err + done.out


def test_an_index_hides_no_tensor_and_stays_in_its_folder(tmp_path):
    (tmp_path / "one.safetensors").write_bytes(serialise({"listed": GRID, "unlisted": GRID}))
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"listed": "one.safetensors", "absent": "two.safetensors"}}))
    assert list(read_file(index).entries) == ["listed", "absent", "unlisted"]
    index.write_text(json.dumps({"weight_map": {"listed": "../one.safetensors"}}))
    with pytest.raises(InputError, match="files in its folder"):
        read_file(index)


def test_a_file_of_one_tensor_gives_it_its_name(same_bits):
    same_bits(read_file(PT / "lone.pt").entries["lone"](), GRID.T)


def test_no_code_from_a_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name, content in {
        "a.pt": zipped({"x/data.pkl": pickle.dumps({"a": Trap()}, 2)}),
        "a.pth": pickle.dumps(Trap()),
        "a.npy": saved(np.save, np.array(Trap())),
    }.items():
        with pytest.raises(InputError, match="no code"):
            read(tmp_path / name, content)
    assert not (tmp_path / "ran").exists()


def test_odd_and_huge_tensors_do_no_harm_until_they_are_read(tmp_path):
    path = tmp_path / "x.safetensors"
    header = safetensors_header(
        rows=("F4", [1, 4], 2),
        ragged=("F4", [2, 1], 1),
        odd=("C64", [1], 8),
        huge=("U8", [1 << 35], 1 << 35),
    )
    path.write_bytes(header + b"\x21\xf7\x43")
    os.truncate(path, len(header) + 11 + (1 << 35))
    entries = read_file(path).entries
    assert as_format("x", entries["rows"](), "e2m1").tolist() == [[0.5, 1, 6, -6]]
    assert entries["ragged"]().tolist() == [[1.5], [2]]
    for name, message in (("odd", "C64 is not supported"), ("huge", "over the limit")):
        with pytest.raises(InputError, match=message):
            entries[name]()
    path.unlink()


def bomb():
    content = bytearray(zipped({"x.npy": npy_header((1 << 31,)) + bytes(1000)}, zipfile.ZIP_DEFLATED))
    at = content.rindex(b"PK\1\2") + 24
    content[at : at + 4] = ((1 << 31) + 128).to_bytes(4, "little")
    return bytes(content)


@pytest.mark.parametrize(
    "content",
    [
        npy_header((1 << 40, 1 << 40)),
        npy_header((0, 1 << 62)),
        bomb(),
        pt_view(np.ones(1, np.float32), 0, (1 << 15, 1 << 15), (0, 0)),
        zipped({"x/data.pkl": b"\x80\2)" + b"\x85" * 100_000 + b"."}),
    ],
    ids=["shape", "empty shape", "zip bomb", "stride 0", "deep pickle"],
)
def test_limits(tmp_path, content):
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path / "x.pt", content)


def test_long_and_tangled_pickles(tmp_path, monkeypatch):
    shared = {"x": 1.0}
    for _ in range(8):
        shared = {"l": shared, "r": shared}
    shared["self"] = shared
    path = tmp_path / "x.pt"
    assert read(path, zipped({"x/data.pkl": pickle.dumps(shared)}), "l.r." * 4 + "x") == 1
    with monkeypatch.context() as patch:
        patch.setattr(nesting, "MAX_ENTRIES", 100)
        with pytest.raises(InputError, match="over the limit"):
            read_file(path)
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_file(path)


def mutated(content, draw):
    content = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at, source = draw.randrange(len(content) + 1), draw.randrange(len(content) + 1)
        patches = [
            draw.randbytes(1),
            b"\xff" * 4,
            b"\0",
            b"9" * 12,
            b"",
            content[source : source + draw.randint(1, 9)],
        ]
        patch = draw.choice(patches)
        content[at : at + draw.choice([len(patch)] * 6 + [0, 1, len(content)])] = patch
    return bytes(content)


def fuzz_targets():
    """A suffix, the bytes to damage, and what wraps them, so that no checksum hides the damage."""
    with zipfile.ZipFile(PT / "zip.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    npy = saved(np.save, np.asfortranarray(GRID[:2, :2]))
    return {
        "npy": (".npy", npy, bytes),
        "npz": (".npz", saved(np.savez_compressed, x=GRID, text="gemm"), bytes),
        "npz member": (".npz", npy, lambda content: zipped({"x.npy": content})),
        "safetensors": (
            ".safetensors",
            safetensors_header(x=("F4", [2, 2], 2), y=("F16", [], 2)) + bytes(4),
            bytes,
        ),
        "pt": (".pt", (PT / "lone.pt").read_bytes(), bytes),
        "pt pickle": (".pt", members["zip/data.pkl"], lambda x: zipped(members | {"zip/data.pkl": x})),
        "pickle": (".pkl", (PT / "nested5.pkl").read_bytes(), bytes),
        "text pickle": (".pkl", pickle.dumps({"x": [GRID[0], 0.5, {1}]}, 0), bytes),
        "objects": (
            ".npz",
            saved(np.save, {"x": GRID, "y": np.array([1, 2], object)}),
            lambda x: zipped({"x.npy": x}),
        ),
        "index": (".bin.index.json", (PT / "trainer/pytorch_model.bin.index.json").read_bytes(), bytes),
        "old pt": (".pt", (PT / "old.pt").read_bytes(), bytes),
    }


@pytest.mark.parametrize("kind", fuzz_targets())
def test_damage_gives_tensors_or_an_input_error(tmp_path, kind):
    (suffix, content, wrap), draw, refused = fuzz_targets()[kind], random.Random(kind), 0
    rounds, path = int(os.environ.get("ZEROULP_FUZZ_ROUNDS", 200)), tmp_path / f"x{suffix}"
    for _ in range(rounds):
        path.write_bytes(wrap(mutated(content, draw)))
        try:
            entries = read_file(path).entries
        except InputError:
            entries, refused = {}, refused + 1
        for entry in entries.values():
            with suppress(InputError):
                assert isinstance(entry(), np.ndarray)
    assert refused < rounds


@given(st.text("e4m3f:x,=ldskipbg0129F -²", max_size=12))
def test_any_raw_description_is_read_or_refused(text):
    with suppress(InputError):
        assert RawLayout.parse(f"e4m3:{text}").dtype == E4M3.dtype
