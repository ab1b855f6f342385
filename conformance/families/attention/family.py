"""The two families of attention: decoding over a cache, and blocks of keys on tensor cores."""

from collections.abc import Iterator

from zeroulp.conformance.diagnosis.replay import Hypothesis
from zeroulp.conformance.families.attention.bound import decode_bands, flash_bands
from zeroulp.conformance.families.attention.cache_faults import cache_faults
from zeroulp.conformance.families.attention.decode import Decoding
from zeroulp.conformance.families.attention.flash import Flashing, flash_faults
from zeroulp.conformance.families.attention.flash_search import flash_spaces
from zeroulp.conformance.families.attention.foreign_pages import foreign_pages
from zeroulp.conformance.families.attention.sample import cache_sample
from zeroulp.conformance.families.attention.search import cache_readings, decode_spaces
from zeroulp.conformance.families.attention.softmax_faults import (
    legal_softmaxes,
    merges_of_other_splits,
    softmax_faults,
)
from zeroulp.conformance.families.family import Family


def _decode_faults(subject: Decoding) -> Iterator[Hypothesis]:
    for listed in (legal_softmaxes, softmax_faults, cache_faults, foreign_pages, merges_of_other_splits):
        yield from listed(subject)


DECODE = Family(
    Decoding,
    _decode_faults,
    bands=decode_bands,
    search_spaces=decode_spaces,
    core_parameters=("arch",),
    readings=cache_readings,
    sample=cache_sample,
)
FLASH = Family(Flashing, flash_faults, bands=flash_bands, search_spaces=flash_spaces)
