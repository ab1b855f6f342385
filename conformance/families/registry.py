"""The operator families, under the names that models give for theirs."""

from collections.abc import Iterator

from zeroulp.conformance.diagnosis.replay import Hypothesis
from zeroulp.conformance.families.attention.cache_faults import cache_faults
from zeroulp.conformance.families.attention.decode import Decoding
from zeroulp.conformance.families.attention.flash import Flashing, flash_faults
from zeroulp.conformance.families.attention.sample import cache_sample
from zeroulp.conformance.families.attention.search import cache_readings, decode_spaces, flash_spaces
from zeroulp.conformance.families.attention.softmax_faults import legal_softmaxes, softmax_faults
from zeroulp.conformance.families.family import Family
from zeroulp.conformance.families.matmul.family import DOT, MATMUL
from zeroulp.conformance.families.quantise.subject import Conversion, Quantising, quantiser_faults
from zeroulp.simulator.models.model import Model


def _decode_faults(subject: Decoding) -> Iterator[Hypothesis]:
    yield from (*legal_softmaxes(subject), *softmax_faults(subject), *cache_faults(subject))


_FAMILIES = {
    "matmul": MATMUL,
    "dot": DOT,
    "decode": Family(Decoding, _decode_faults, decode_spaces, ("arch",), cache_readings, cache_sample),
    "attention": Family(Flashing, flash_faults, flash_spaces),
    "quantise": Family(Quantising, quantiser_faults, core_parameters=("arch",)),
    "conversion": Family(Conversion, core_parameters=("arch",)),
    "elementwise": Family(core_parameters=("arch",)),
    None: Family(),
}


def family_of(model: Model | None) -> Family:
    return _FAMILIES[model.family if model else None]
