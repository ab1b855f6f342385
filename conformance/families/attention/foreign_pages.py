"""Decode attention in which a page of a sequence is another page of the batch, as by a wrong page table."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.diagnosis.words import first_few
from zeroulp.conformance.families.attention.common_faults import PAGES
from zeroulp.conformance.families.attention.decode import Decoding, heads_of
from zeroulp.simulator.formats import widen

_MOST_SEQUENCES = 8
_MOST_TOKENS = 1 << 16
_MOST_LEFT = 1 / 16
_FITTED_VALUES = 4
"""To pick one among millions of pairs of pages."""


class _Entry(NamedTuple):
    page: int
    source: int
    source_page: int


def _with_entries(size: int, entries: Mapping[int, _Entry], r: Replay) -> Replay:
    """Slots that the other page does not fill hold zeros."""
    if (entry := entries.get(r.index)) is None:
        return r
    changed = {}
    for name, other in heads_of(r.parts[entry.source].tensors, r.rows).items():
        changed[name] = r.tensors[name].copy()
        slots = changed[name][entry.page * size :][:size]
        tokens = other[entry.source_page * size :][: len(slots)]
        slots[...] = 0
        slots[: len(tokens)] = tokens
    return r.put(**changed)


class _Pulls:
    """For one wrong head: each token's weight, and its pull w·(v − got). A page's are those of its tokens.

    The kernel's output is the weighted mean of what it read, so there the pulls add up to zero.
    """

    def __init__(self, subject: Decoding, sequence: int) -> None:
        steps, rows = subject.steps, subject.parts[sequence].rows
        head = int(subject.wrong[rows.start : rows.stop].sum(axis=1).argmax())
        got, q = widen(subject.got["out"][rows[head]]), widen(subject.parts[sequence].tensors["q"][head])
        caches = [heads_of(part.tensors, np.array([head])) for part in subject.parts]
        scores = [steps.cache(x, "k").float64(0)[:, 0] @ q * steps.scale_log2 for x in caches]
        top, self.sequence = scores[sequence].max(), sequence
        # The last column holds the weights.
        self.tokens = [
            np.exp2(s - top)[:, None]
            * np.column_stack([steps.cache(x, "v").float64(0)[:, 0] - got, np.ones_like(s)])
            for s, x in zip(scores, caches, strict=True)
        ]
        self.empty_slot = np.exp2(-top) * np.append(-got, 1)
        self.is_seen = np.arange(len(scores[sequence])) >= steps.visible(len(scores[sequence])).start

    def best_entry(self, size: int) -> _Entry | None:
        paged = [
            np.vstack([x, np.tile(self.empty_slot, (-len(x) % size, 1))]).reshape(-1, size, x.shape[1])
            for x in self.tokens
        ]
        sources = [(sequence, page) for sequence, pages in enumerate(paged) for page in range(len(pages))]
        is_seen = np.pad(self.is_seen, (0, -len(self.is_seen) % size)).reshape(-1, size)
        own, every = (paged[self.sequence] * is_seen[..., None]).sum(axis=1), np.concatenate(paged)
        total, left = own.sum(axis=0), np.empty((len(own), len(every)))
        masks, which = np.unique(is_seen, axis=0, return_inverse=True)
        for number, mask in enumerate(masks):
            pages = which.ravel() == number
            rest, put = total - own[pages], every[:, mask].sum(axis=1)
            x, y = rest[:, :-1], put[:, :-1]
            squares = np.square(x).sum(axis=1)[:, None] + 2 * x @ y.T + np.square(y).sum(axis=1)
            left[pages] = np.sqrt(np.abs(squares)) / (rest[:, -1:] + put[:, -1])
        page, source = np.unravel_index(np.nan_to_num(left, nan=np.inf).argmin(), left.shape)
        is_near = left[page, source] < _MOST_LEFT * np.linalg.norm(total[:-1]) / total[-1]
        return _Entry(int(page), *sources[source]) if is_near else None


def foreign_pages(subject: Decoding) -> Iterator[Hypothesis]:
    failing = [sequence for sequence in subject.failing if subject.lengths[sequence]]
    if sum(subject.lengths) > _MOST_TOKENS:
        return
    found: dict[int, dict[int, _Entry]] = {size: {} for size in PAGES}
    for sequence in sorted(failing, key=lambda i: -subject.wrong[subject.parts[i].rows].sum())[
        :_MOST_SEQUENCES
    ]:
        pulls = _Pulls(subject, sequence)
        for size, entries in found.items():
            if entry := pulls.best_entry(size):
                entries[sequence] = entry
    for size, entries in found.items():
        if entries:
            wrong = (
                f"page {x.page} of sequence {sequence} is page {x.source_page} of sequence {x.source}"
                for sequence, x in sorted(entries.items())
            )
            text = f"with pages of {size} tokens, {first_few(wrong, 4)}"
            change = partial(_with_entries, size, entries)
            yield Hypothesis("page_address", text, change, fitted_values=_FITTED_VALUES * len(entries))
