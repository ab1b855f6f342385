"""`zeroulp doctor`: what this machine can run, and why not."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass

from zeroulp.commands import Outcome
from zeroulp.conformance.observe.devices import LiveGpu
from zeroulp.conformance.observe.observations import NoObservation
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.observe.simulated.compiling import compiler
from zeroulp.conformance.observe.simulated.cuda_headers import include_folders
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.architecture_check import check_architecture
from zeroulp.conformance.suites.runner import run_case
from zeroulp.device.compiler import compiler_version
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import driver_version, find_gpu, import_cupy
from zeroulp.reports import terminal
from zeroulp.simulator.errors import ToolUnavailable
from zeroulp.simulator.oracles import get_oracle


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    text: str


def doctor(*, quiet: bool) -> Outcome:
    findings = [*_examine(), _simulate()]
    if not quiet:
        terminal.print_table([("ok" if found.ok else "no", found.name, found.text) for found in findings])
    return 0, {"checks": [asdict(found) for found in findings]}


def _examine() -> list[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "oracle": lambda: f"on the CPU, threads: {get_oracle().threads}",
        "recordings": _recordings,
        "driver": driver_version,
        "cupy": lambda: f"CuPy {import_cupy().__version__}",
        "compiler": compiler_version,
        "gpu": _gpu,
    }
    findings = []
    for name, check in checks.items():
        try:
            findings.append(Finding(name, True, check()))
        except DeviceUnavailable as error:
            findings.append(Finding(name, False, str(error)))
    if lacking := ", ".join(finding.name for finding in findings[2:] if not finding.ok):
        return [
            *findings,
            Finding("arch", False, f"lacks {lacking}, so no tensor core is probed"),
            Finding("live", False, f"lacks {lacking}, so zeroulp run replays recordings"),
        ]
    return [*findings, _arch(), _live()]


def _simulate() -> Finding:
    try:
        name, _ = compiler(), include_folders()
    except ToolUnavailable as error:
        return Finding("simulate", False, str(error))
    return Finding(
        "simulate", True, f"{name}, ptxas and nvdisasm are installed, so kernels can run on the CPU"
    )


def _gpu() -> str:
    try:
        driver_version(), import_cupy()
    except DeviceUnavailable:
        raise DeviceUnavailable("not looked for, since that needs the driver and CuPy") from None
    gpu = find_gpu()
    return f"{gpu.name}, compute capability {gpu.capability[0]}.{gpu.capability[1]}"


def _recordings() -> str:
    cases, missing = all_cases(), Counter[str]()
    for case in cases:
        try:
            Recordings().observe(case)
        except NoObservation as reason:
            missing[reason.status] += 1
    if missing:
        counts = ", ".join(f"{status}: {number}" for status, number in missing.items())
        raise DeviceUnavailable(f"of {len(cases)} cases, {counts}; on a Hopper GPU run: zeroulp record")
    return f"fresh for all {len(cases)} cases"


def _arch() -> Finding:
    try:
        return Finding("arch", *check_architecture(find_gpu()))
    except NoObservation as missing:
        return Finding("arch", False, f"a probe did not run: {missing.message}")


def _live() -> Finding:
    """Run one case for real: nothing less shows that the parts work together."""
    result = run_case(all_cases()[0], LiveGpu(), get_oracle("numpy"))
    return Finding(
        "live", result.status == "exact", result.message or f"{result.name} ran here: {result.status}"
    )
