"""The command line's arguments and exit codes. The work is in `commands`, which loads only when needed."""

import json
import os
import signal
import sys
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from zeroulp import __version__
from zeroulp.commands.withdrawing import withdrawing
from zeroulp.conformance.inspecting.settings import default_folder
from zeroulp.reports.ownership import DRAWN, FAULTS, REPORT, TIMELINES

app = typer.Typer(
    add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)


class DeviceChoice(StrEnum):
    auto = "auto"
    gpu = "gpu"
    recorded = "recorded"
    simulated = "simulated"


Keyword = Annotated[
    str | None, typer.Option("-k", metavar="EXPR", help="Only names that match, e.g. 'ragged and not f32'.")
]
Device = Annotated[
    DeviceChoice, typer.Option(help="auto runs live where it can. simulated runs the kernels on the CPU.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
OracleName = Annotated[
    str,
    typer.Option("--oracle", metavar="auto|gpu|cpu|numpy", help="The oracle's form. All give the same bits."),
]
RecordingsDir = Annotated[
    Path | None, typer.Option("--recordings", metavar="DIR", help="Instead of the recordings in the package.")
]
ModelName = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="Instead of the file's model.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a parameter. May be repeated.")
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="OURS=THEIRS", help="Say which tensor is which, e.g. b=w1. May be repeated."
    ),
]
OtherFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--with", metavar="FILE", help="Take tensors from this file too. May be repeated.", readable=False
    ),
]
RawLayouts = Annotated[
    list[str] | None,
    typer.Option(
        "--raw",
        metavar="NAME=TYPE:SHAPE",
        help="Describe the raw file NAME.bin, e.g. a=e4m3:128x512. Add :F, :ld=N, :skip=N or :big as needed.",
    ),
]
IgnoredNames = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore",
        metavar="NAME",
        help="A tensor, value, file or folder/ that has no part in the result. May be repeated.",
    ),
]
Indices = Annotated[str | None, typer.Option(metavar="LIST", help="Only these, e.g. 0:8,100.")]
Plots = Annotated[
    bool, typer.Option("--plots", help="Save every plot as a PNG file, not only the failures'.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that this command did not write.")]
_REPORT_HELP = "Where to write index.html, results.json and junit.xml."


def _examples(*commands: str) -> str:
    """The end of a command's help. Click does not wrap a paragraph that starts with a backspace."""
    return "\n".join(["\b", "Example:", *(f"  zeroulp {command}" for command in commands)])


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"zeroulp {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Test GPU kernels with no tolerance: a CPU oracle predicts every output bit.

    Exit codes: 0 all exact, 1 bits differ, 2 bad input or usage, 3 could not run, or stale.
    """


@app.command(
    cls=withdrawing(REPORT), epilog=_examples("run", "run -k 'gemm_fp8 and ragged' --device simulated")
)
def run(
    keyword: Keyword = None,
    device: Device = DeviceChoice.auto,
    out: Annotated[Path, typer.Option(metavar="DIR", help=_REPORT_HELP)] = Path("zeroulp-report"),
    plots: Plots = False,
    recordings: RecordingsDir = None,
    oracle: OracleName = "auto",
    as_json: Json = False,
) -> None:
    """Compare our kernels with the oracle, live or from recordings."""
    if "numpy" not in sys.modules:  # its matrices are small, and BLAS's idle threads would spin on our cores
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _dispatch("run", as_json, keyword, device.value, out, plots, recordings, oracle)


@app.command(epilog=_examples("record -k gemm_fp8"))
def record(
    keyword: Keyword = None,
    recordings: RecordingsDir = None,
    oracle: OracleName = "auto",
    as_json: Json = False,
) -> None:
    """Run the suites on the GPU and store recordings."""
    _dispatch("record", as_json, keyword, recordings, oracle)


@app.command(
    epilog=_examples("predict inputs.npz --model torch.matmul --set b_layout=kn -o golden.safetensors")
)
def predict(
    file: Annotated[
        Path, typer.Argument(help="A file or folder of tensors; inputs suffice.", readable=False)
    ],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="OUT", help="The safetensors file to write.")],
    model: ModelName = None,
    settings: Settings = None,
    names: Names = None,
    others: OtherFiles = None,
    raw: RawLayouts = None,
    ignore: IgnoredNames = None,
    rows: Indices = None,
    cols: Indices = None,
    oracle: OracleName = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write the oracle's outputs for a capture's inputs."""
    reading = _reading(model, settings, names, others, raw, ignore)
    _dispatch("predict", as_json, file, out, reading, rows, cols, oracle, force)


@app.command(
    cls=withdrawing(REPORT),
    epilog=_examples(
        "check capture.safetensors", "check dump.npz --model torch.matmul --map b=weight --out report"
    ),
)
def check(
    paths: Annotated[
        list[Path], typer.Argument(help="Files of tensors, or folders of them.", readable=False)
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help=_REPORT_HELP)] = None,
    plots: Plots = False,
    model: ModelName = None,
    settings: Settings = None,
    names: Names = None,
    others: OtherFiles = None,
    raw: RawLayouts = None,
    ignore: IgnoredNames = None,
    oracle: OracleName = "auto",
    as_json: Json = False,
) -> None:
    """Compare captures with the oracle."""
    reading = _reading(model, settings, names, others, raw, ignore)
    _dispatch("check", as_json, paths, out, plots, reading, oracle)


@app.command(
    cls=withdrawing(REPORT, default_folder),
    context_settings={"allow_interspersed_args": False},
    epilog=_examples("simulate --seed 1 my_kernel.py --size 256"),
)
def simulate(
    script: Annotated[
        Path, typer.Argument(help="A Python script. Put our options before it.", readable=False)
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]", help="For the script.")] = None,
    seed: Annotated[int, typer.Option(help="Picks the order of warps and of blocks.")] = 0,
    autotune: Annotated[
        list[str] | None,
        typer.Option(
            metavar="first|all|KERNEL=N", help="Which configurations run. KERNEL=N may be repeated."
        ),
    ] = None,
    checks: Annotated[bool, typer.Option(help="Look for races and for unwritten memory.")] = True,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"{_REPORT_HELP}  [default: zeroulp-report]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a script's Triton and CUDA kernels on the CPU, with an H100's bits.

    PyTorch's own operations run as CPU code.
    """
    _dispatch(
        "simulate", as_json, script, arguments or [], seed, autotune or [], checks, out or default_folder()
    )


@app.command(epilog=_examples("trace capture.safetensors --at 3,17"))
def trace(
    file: Annotated[Path, typer.Argument(help="A file or folder of tensors.", readable=False)],
    at: Annotated[str, typer.Option(metavar="I,J", help="The index of one output.")],
    model: ModelName = None,
    settings: Settings = None,
    names: Names = None,
    others: OtherFiles = None,
    raw: RawLayouts = None,
    ignore: IgnoredNames = None,
    as_json: Json = False,
) -> None:
    """Show how one output came about, step by step."""
    reading = _reading(model, settings, names, others, raw, ignore)
    _dispatch("trace", as_json, file, at, reading)


@app.command(epilog=_examples("identify dump.safetensors --set arch=hopper"))
def identify(
    file: Annotated[Path, typer.Argument(help="A kernel's inputs and output.", readable=False)],
    model: ModelName = None,
    settings: Settings = None,
    names: Names = None,
    others: OtherFiles = None,
    raw: RawLayouts = None,
    ignore: IgnoredNames = None,
    as_json: Json = False,
) -> None:
    """Find the models and parameters that reproduce a dump."""
    _dispatch("identify", as_json, file, _reading(model, settings, names, others, raw, ignore))


@app.command(epilog=_examples("layout smem.swizzle128 -o swizzle.svg"))
def layout(
    name: Annotated[
        str | None,
        typer.Argument(help="Such as smem.swizzle128, or as CuTe or Triton prints it. Without it, a list."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="FILE", help="The .svg, .png or .html to write.", readable=False),
    ] = None,
    at: Annotated[str | None, typer.Option(metavar="R,C", help="Say who holds this element.")] = None,
    thread: Annotated[
        str | None,
        typer.Option(
            "--thread", "--holder", metavar="W,L", help="Say what this thread (or offset, or ticket) holds."
        ),
    ] = None,
    settings: Settings = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """List or draw layouts, and count bank conflicts."""
    _dispatch("layout", as_json, name, out, at, thread, settings or [], force)


@app.command(cls=withdrawing(DRAWN), epilog=_examples("report zeroulp-report --out copy"))
def report(
    results: Annotated[Path, typer.Argument(help="A results.json, or its folder.", readable=False)],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, beside the results.")] = None,
    plots: Plots = False,
    as_json: Json = False,
) -> None:
    """Draw the report again from results.json."""
    _dispatch("report", as_json, results, out, plots)


@app.command(cls=withdrawing(FAULTS), epilog=_examples("faults -k b_unsigned"))
def faults(
    keyword: Keyword = None,
    device: Device = DeviceChoice.auto,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the matrix.")] = Path("zeroulp-report"),
    recordings: RecordingsDir = None,
    record: Annotated[bool, typer.Option("--record", help="Run on the GPU, and store recordings.")] = False,
    as_json: Json = False,
) -> None:
    """Plant each known fault in our kernels, and show which checks catch it."""
    _dispatch("faults", as_json, keyword, device.value, out, recordings, record)


@app.command(epilog=_examples("models", "models --model gemm"))
def models(
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Show this model's tensors and parameters.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Show every model in full, and each GPU's tensor cores.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the models, a line for each."""
    _dispatch("models", as_json, model, details)


@app.command(epilog=_examples("doctor"))
def doctor(as_json: Json = False) -> None:
    """Say what this machine can run, and why not."""
    _dispatch("doctor", as_json)


@app.command(epilog=_examples("bench -k gemm_fp8 --plot roofline.png"))
def bench(
    keyword: Keyword = None,
    plot: Annotated[Path | None, typer.Option(metavar="PNG", help="Draw the kernels on a roofline.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Time our kernels and the oracle beside their peers."""
    _dispatch("bench", as_json, keyword, plot, force)


@app.command(cls=withdrawing(TIMELINES), epilog=_examples("semaphore --splits 3 --out timelines"))
def semaphore(
    splits: int = 4,
    tiles: int = 2,
    resident: Annotated[
        int | None, typer.Option(help="Blocks that run at once. By default, each limit.")
    ] = None,
    fault: Annotated[str | None, typer.Option(metavar="NAME", help="Show this fault alone.")] = None,
    runs: Annotated[int, typer.Option(help="Random schedules, where there are too many to try all.")] = 200,
    seed: int = 0,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to draw the timelines.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Explore the split-K semaphore, and show how each fault breaks it."""
    _dispatch("semaphore", as_json, splits, tiles, resident, fault, runs, seed, out, force)


@app.command(epilog=_examples("sfu-tables -o sfu.npz"))
def sfu_tables(
    out: Annotated[Path, typer.Option("-o", "--out", metavar="OUT", help="The .npz file to write.")],
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Measure the ex2 and rcp tables on this GPU, and compare them with ours."""
    _dispatch("sfu_tables", as_json, out, force)


def _reading(model: str | None, *repeated: list[Any] | None) -> Any:
    from zeroulp.commands.settings import Reading

    return Reading(model, *(tuple(values or ()) for values in repeated))


def _dispatch(command: str, as_json: bool, *arguments: Any) -> NoReturn:
    from zeroulp import commands
    from zeroulp.device.errors import DeviceUnavailable, LaunchError
    from zeroulp.simulator.errors import InputError, ToolUnavailable
    from zeroulp.simulator.float_mode import default_mode

    try:
        with default_mode():
            work = getattr(import_module(f"zeroulp.commands.{command}"), command)
            code, document = work(*arguments, quiet=as_json)
    except Exception as error:  # left alone, it would exit with 1, which means that bits differ
        code, message = 2 if isinstance(error, InputError | LaunchError) else 3, str(error)
        if isinstance(error, MemoryError):
            message = commands.OUT_OF_MEMORY
        elif code == 3 and not isinstance(error, DeviceUnavailable | ToolUnavailable):
            message = f"could not run: {type(error).__name__}: {error}"
        commands.complain(message)
        document = {"error": message, **({"results": []} if command in ("run", "record", "check") else {})}
    try:
        if as_json:
            print(json.dumps({"format": 1, **document}, allow_nan=False))
        sys.stdout.flush()
    except OSError as error:
        commands.complain(f"cannot write to standard output: {error.strerror}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        code = 3
    raise typer.Exit(code)


def main() -> None:
    if hasattr(signal, "SIGPIPE"):  # Typer and Rich would answer a closed pipe with exit code 1
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    app(prog_name="zeroulp")
