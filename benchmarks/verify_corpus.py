"""Verifies other people's Triton kernels, forward and backward, against plain references.

It needs `pip install liger-kernel fla-core torchao`. A kernel gets the worst verdict of the cases that launch
it. With `--off-by X`, the last output of each reference is multiplied by 1 + X, or raised by 1 if it is of
integers, and the kernel must then not be right.

Exit codes: 0 if no kernel is wrong or fails and at least 90 % are right, and 1 if not.
"""

import argparse
import os
import re
import secrets
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from functools import partial

import torch
from corpus_cases import CALLS, Inputs
from corpus_launches import watching
from corpus_references import REFERENCES

import zeroulp

STATUSES = "right", "undecided", "failed", "wrong"
"""From the best to the worst."""


def tensors(result):
    return [y for y in (result if isinstance(result, tuple | list) else [result]) if y is not None]


def with_gradients(function):
    def run(arguments, gradients):
        outputs = tensors(function(*arguments))
        kept = [y.detach().clone() for y in outputs]  # a backward pass may write over them
        if not gradients:
            return kept
        leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
        return *kept, *torch.autograd.grad([outputs[i] for i in gradients], leaves, [*gradients.values()])

    return run


def as_inductor_traces(function):
    """With the output as its own gradient."""

    def run(arguments, gradients):
        arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        if not (y := function(*arguments)).requires_grad:
            return y
        return y, *torch.autograd.grad(y, [x for x in arguments if x.requires_grad], y.detach())

    return run


def prepared(case, seed):
    """The kernel, its reference and their inputs."""
    function, arguments = CALLS[case]
    inputs = {"arguments": arguments(draw := Inputs(False, seed)), "gradients": {}}
    if case in REFERENCES:
        outputs = enumerate(tensors(function(*arguments(draw))))
        inputs["gradients"] = {
            i: draw(*y.shape, dtype=y.dtype).detach() for i, y in outputs if y.requires_grad
        }
        return with_gradients(function), with_gradients(REFERENCES[case]), inputs

    from corpus_inductor import run_compiled

    def compiled(arguments, gradients):
        return run_compiled(case.partition(".")[2], function, arguments)

    compiled(**inputs)  # the first call traces, which `verify` must not watch
    return compiled, as_inductor_traces(function), inputs


def outcome(kernel, reference, inputs):
    try:
        return "right", zeroulp.verify(kernel, reference, **inputs).summary()
    except zeroulp.Undecided as error:
        return "undecided", str(error)
    except zeroulp.MismatchError as error:
        return "wrong", str(error)


def scaled(reference, factor, **inputs):
    *outputs, last = tensors(reference(**inputs))
    return *outputs, last * factor if last.is_floating_point() else last + 1


def run(case, seed, off_by):
    """Its status, its words, its kernels, and its status against a reference that is off."""
    kernels, control = set(), None

    def watch(call, storages, launch):
        kernels.add(call.kernel)
        launch()

    try:
        with zeroulp.simulate():
            kernel, reference, inputs = prepared(case, seed)
            with watching(watch):
                status, words = outcome(kernel, reference, inputs)
            if off_by and status == "right":
                control, _ = outcome(kernel, partial(scaled, reference, 1 + off_by), inputs)
    except Exception:
        status, words = "failed", traceback.format_exc(-8)
    return status, words, kernels or {case}, control


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--seed", type=int, default=secrets.randbits(24), help="by default a fresh one")
    parser.add_argument("--off-by", type=float, default=0, metavar="X")
    options = parser.parse_args()
    cases = [x for x in CALLS if (x in REFERENCES or x.startswith("inductor.")) and re.search(options.k, x)]
    if not cases:
        parser.error(f"no case matches {options.k}")
    os.environ["ZEROULP_REPORT"] = "off"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"seed {options.seed}")
    of_kernel, of_cases, controls = defaultdict(list), Counter(), Counter()
    for case in cases:
        status, words, kernels, control = run(case, options.seed, options.off_by)
        print(f"{status:10}{case}", f"(off: {control})" if control else "", flush=True)
        if status != "right":
            print(*(f"    {line}" for line in words.splitlines()), sep="\n", flush=True)
        of_cases[status] += 1
        controls.update([control] if control else [])
        for kernel in kernels:
            of_kernel[kernel].append(status)
    worst = {kernel: max(statuses, key=STATUSES.index) for kernel, statuses in of_kernel.items()}
    for package in sorted({kernel.partition(".")[0] for kernel in worst}):
        print(f"kernels of {package}:", dict(Counter(x for k, x in worst.items() if k.startswith(package))))
    counts = Counter(worst.values())
    print("cases:", dict(of_cases), "kernels:", dict(counts), "references that are off:", dict(controls))
    return int(
        bool(counts["wrong"] or counts["failed"] or controls["right"]) or counts["right"] < 0.9 * len(worst)
    )


if __name__ == "__main__":
    sys.exit(main())
