"""What makes a model of this family out of a function that checks its arguments and gives a `Product`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypedDict

from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import Selection
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.plans import planner, runs_plan
from zeroulp.simulator.models.storage import Granularity, Storage
from zeroulp.simulator.oracles import Oracle

_P = ParamSpec("_P")

LISTS = dict.fromkeys(("bias", "offsets", "indices"), 1)
MATRICES = dict.fromkeys(("a", "b", "c", "scale_a", "scale_b", "scale_bias"), 2)


class Options(TypedDict, total=False):
    """The arguments of `Product.run`, which every model of this family takes."""

    rows: Selection
    cols: Selection
    oracle: str | Oracle


def runs_product(architectures: Coverage) -> Callable[[Callable[_P, Product]], Callable[_P, Array]]:
    """Make the function compute the product that it describes. It must end in `**_: Unpack[Options]`."""
    return runs_plan(architectures, Product.checked)


def product_model(name: str, function: Callable[..., Array], storage: Storage, **fields: Any) -> Model:
    """The model of a function that `runs_product`. `fields` are further ones of `Model`."""
    plan = planner(function)

    def float64(*tensors: Array, rows: Selection = None, cols: Selection = None, **arguments: Any) -> Array:
        product: Product = plan(*tensors, **arguments)
        return product.float64(rows, cols)

    # As for any model, the signature of its float64 form names the parameters that say what is computed.
    only_how = {*vars(Gemm()), *fields.get("searched", ())} - {"scaling", "alpha", "beta", "gated_silu"}
    arguments = inspect.signature(function).parameters.values()
    vars(float64)["__signature__"] = inspect.Signature([x for x in arguments if x.name not in only_how])
    fields = {"float64": float64, "storage": storage, "family": "matmul", "plan": plan} | fields
    return Model(name, function, **fields)


def product_storage(
    formats: Mapping[str, tuple[str, ...]], scalings: Mapping[str, Granularity] | None = None, **fields: Any
) -> Storage:
    return Storage(formats, MATRICES | LISTS, scalings or {}, **fields)
