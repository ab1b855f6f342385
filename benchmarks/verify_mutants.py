"""Verifies seeded mutants of correct kernels, and puts `assert_close` and `allclose` beside that.

Whether a mutant changes the mathematics is decided with no shadows: it is built with float64 for every float,
and so is its original. The two tolerances get the float64 reference, rounded to the output's type.

Exit codes: 0 if no changed mutant is called right and no other one wrong, and 1 if not.
"""

import argparse
import os
import re
import sys
import warnings
from collections import Counter, defaultdict

import numpy as np
import torch
from mutation_subjects import TritonSubject, fill_new_tensors, subjects, widened
from mutations import mutants

import zeroulp

FLOAT64_NOISE = 1e-13
"""Of the largest output. A sum in another order is the same mathematics."""


def verdict(kernel, subject):
    try:
        return zeroulp.verify(kernel, subject.reference, **subject.inputs).status, ""
    except zeroulp.Undecided as error:
        return "cannot tell", error.result["reasons"][0]
    except zeroulp.MismatchError:
        return "wrong", ""
    except zeroulp.KernelError as error:
        return "KernelError", error.kind


def change(got, original):
    """The largest, over the largest output."""
    gaps = (
        np.nan_to_num(abs(got[name] - x), nan=np.inf).max() / abs(x).max() for name, x in original.items()
    )
    return max(gaps)


def failed_tolerances(kernel, subject):
    with zeroulp.simulate(checks=False):
        outputs = kernel(**subject.inputs)
    for name, want in subject.reference(**widened(subject.inputs)).items():
        got, want = outputs[name], want.to(outputs[name].dtype)
        try:
            torch.testing.assert_close(got, want)
        except AssertionError:
            yield "assert_close"
        if not torch.allclose(got.double(), want.double(), rtol=1e-2, atol=1e-2):
            yield "allclose"


def compiled(subject, text):
    """None if the compiler refuses it."""
    from triton import CompilationError

    try:
        kernel = subject.built(text)
        with zeroulp.simulate(checks=False):
            kernel(**subject.inputs)
    except (SyntaxError, CompilationError, zeroulp.InputError):
        return None
    except zeroulp.KernelError:
        pass
    return kernel


def try_mutants(subject, count, seed, rows):
    def add(row, kernel, status):
        failed = set(failed_tolerances(kernel, subject)) if status != "KernelError" else ()
        rows[row].update(["all", status, *failed])
        return sorted(failed)

    status, _ = verdict(kernel := subject.built(subject.text), subject)
    print(f"{subject.name}: {status}; fails", add("not mutated", kernel, status), flush=True)
    original = subject.in_float64(subject.text)
    for mutant in mutants(subject.text, subject.body, seed):
        if not (kernel := compiled(subject, mutant.text)):
            rows["does not compile"]["all"] += 1
            continue
        status, why = verdict(kernel, subject)
        if status == "KernelError":  # it has no defined outputs
            row, why = "breaks a rule", why
        else:
            size = change(subject.in_float64(mutant.text), original)
            row, why = "changed" if size > FLOAT64_NOISE else "the same", f"by {size:.0e} {why}"
            if (
                row == "changed"
                and isinstance(subject, TritonSubject)
                and subject.code(mutant.text) == subject.code(subject.text)
            ):
                row = "the original's code"  # as 1.001 is 1 in bf16
        failed = add(row, kernel, status)
        rows["kinds"][mutant.kind] += 1
        print(f"  {row} | {status} | {why} | {failed} | {mutant.kind} | {mutant.line}", flush=True)
        if not (count := count - 1):
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the kernels whose names match")
    parser.add_argument("--each", type=int, default=32, help="mutants of each kernel")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not (chosen := [x for x in subjects() if re.search(options.k, x.name)]):
        parser.error(f"no kernel matches {options.k}")
    os.environ["ZEROULP_REPORT"] = "off"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    fill_new_tensors()
    rows = defaultdict(Counter)
    for subject in chosen:
        try_mutants(subject, options.each, options.seed, rows)
    for row, counts in rows.items():
        print(f"{row}: {dict(counts)}")
    return int(bool(rows["changed"]["right"] or rows["the same"]["wrong"] or rows["not mutated"]["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
