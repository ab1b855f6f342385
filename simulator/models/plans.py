"""What makes a model's function out of one that checks its arguments and gives a plan."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, get_args

from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.parameters import OPTIONS, checked
from zeroulp.simulator.oracles import Oracle

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


class Runs(Protocol[_R]):
    def run(self, *, oracle: str | Oracle = ...) -> _R: ...


class OracleOption(TypedDict, total=False):
    oracle: str | Oracle


def runs_plan(
    architectures: Coverage, check: Callable[[Any], Any] = lambda plan: plan
) -> Callable[[Callable[_P, Runs[_R]]], Callable[_P, _R]]:
    """Make the function run the plan that it returns, and keep the original as its attribute `plan`.

    It must end in `**_`, for the arguments of the plan's `run`. `check` passes a plan on, or refuses it.
    """

    def decorate(describe: Callable[_P, Runs[_R]]) -> Callable[_P, _R]:
        described = inspect.signature(describe)
        running = inspect.signature(described.return_annotation.run)
        (*own, _), (_, *options) = described.parameters.values(), running.parameters.values()
        options = [option.replace(kind=option.KEYWORD_ONLY) for option in options]
        (result,) = get_args(described.return_annotation) or (running.return_annotation,)
        signature = inspect.Signature([*own, *options], return_annotation=result)

        @checked(architectures)
        @functools.wraps(describe)
        def plan(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            if unknown := kwargs.keys() - signature.parameters.keys():
                raise TypeError(f"{describe.__name__}() got an unexpected keyword argument {min(unknown)!r}")
            return check(describe(*args, **kwargs))

        @in_default_mode
        @functools.wraps(plan)
        def run(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            return plan(*args, **kwargs).run(**{name: kwargs[name] for name in OPTIONS if name in kwargs})

        vars(run).update(__signature__=signature, plan=plan, architectures=architectures)
        return run

    return decorate


def planner(function: Callable[..., Any]) -> Any:
    """What gives the plan of a function that `runs_plan`, from the same arguments."""
    return vars(function)["plan"]
