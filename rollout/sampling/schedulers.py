"""Which of diffusers' schedulers a `Schedule` can follow, and with which options. Any other is refused by name."""

import inspect
import math
from typing import Any

import numpy as np

from lora.errors import quoted

_FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
_UNIPC = "UniPCMultistepScheduler"
_SOLVERS = ("DPMSolverMultistepScheduler", "DPMSolverSinglestepScheduler", _UNIPC)  # for either kind of model
_NOISE = (
    *_SOLVERS,
    "DDIMParallelScheduler",
    "DDIMScheduler",
    "DDPMParallelScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverSDEScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "SASolverScheduler",
)

# Each option, with the values that we follow.
Followed = dict[str, tuple[Any, ...]]
_RESPACING: Followed = dict.fromkeys(
    ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas"), (False,)
)
_FLOW_OPTIONS: Followed = dict.fromkeys(("stochastic_sampling", "invert_sigmas", "thresholding"), (False,))
_NOISE_OPTIONS: Followed = _RESPACING | {
    "use_flow_sigmas": (False,),
    "thresholding": (False,),
    "prediction_type": ("epsilon", "v_prediction", "sample"),
    "beta_schedule": ("linear", "scaled_linear", "squaredcos_cap_v2"),
    "interpolation_type": ("linear",),
    "timestep_type": ("discrete",),
    "lambda_min_clipped": (-math.inf,),
}


def check_flow(scheduler: Any, options: dict[str, Any]) -> None:
    """`options` are for its `set_timesteps`."""
    name = type(scheduler).__name__
    instead = f"the model's own scheduler, a {_FLOW_EULER}, or UniPC or DPM-Solver with use_flow_sigmas=True"
    stock = _stock_class(scheduler, (_FLOW_EULER, *_SOLVERS), "flow", instead)
    followed = dict(_FLOW_OPTIONS)
    if stock.__name__ != _FLOW_EULER:
        followed |= _RESPACING | {"use_flow_sigmas": (True,)}
        if "prediction_type" in _chosen(scheduler, stock):
            followed["prediction_type"] = ("flow_prediction",)
        if stock.__name__ == _UNIPC and "sigmas" not in options:
            del followed["use_karras_sigmas"]  # the only respacing that a solver turns into flow sigmas
    _check_options(scheduler, stock, followed, "flow")

    taken = inspect.signature(scheduler.set_timesteps).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    for option in options:
        if option not in taken and not open_ended:
            raise ValueError(f"{name} does not take {option}; leave that out, or use a {_FLOW_EULER}")
    # Respacing keeps only the first and the last, which is all that evenly spaced sigmas say.
    if "sigmas" in options and not np.allclose(np.diff(options["sigmas"], 2), 0, atol=1e-6):
        for option in _RESPACING:
            if option in _defaults(stock) and scheduler.config[option]:
                raise ValueError(f"sigmas would be ignored: {name} replaces them, as it has {option}=True; drop one")


def ddim_config(scheduler: Any) -> dict[str, Any]:
    """The config of the DDIMScheduler that stands in for a noise model's scheduler."""
    instead = "a DDIMScheduler with the betas that the model was trained on"
    stock = _stock_class(scheduler, _NOISE, "noise", instead)
    _check_options(scheduler, stock, _NOISE_OPTIONS, "noise")
    betas = {name: value for name, value in scheduler.config.items() if name.startswith("beta_")}  # defaults differ
    return _chosen(scheduler, stock) | betas | {"clip_sample": scheduler.config.get("clip_sample", False)}


def _stock_class(scheduler: Any, names: tuple[str, ...], kind: str, instead: str) -> type:
    for cls in type(scheduler).__mro__:
        if cls.__name__ in names:
            return cls
    name = type(scheduler).__name__
    raise ValueError(f"the engine cannot follow {name} on a {kind} model; set pipeline.scheduler to {instead}")


def _check_options(scheduler: Any, stock: type, followed: Followed, kind: str) -> None:
    """A config also carries the options of schedulers that it was made from, which this one does not read."""
    for option in _defaults(stock):
        value = scheduler.config.get(option)
        if option in followed and value is not None and value not in followed[option]:
            name, allowed = type(scheduler).__name__, " or ".join(map(repr, followed[option]))
            raise ValueError(
                f"the engine cannot follow {name}'s {option}={quoted(value)} on a {kind} model; set it to {allowed}"
            )


def _defaults(stock: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(stock).parameters.items()}


def _chosen(scheduler: Any, stock: type) -> dict[str, Any]:
    """Its config, less what was left to default. diffusers goes on listing an option as such after it is changed."""
    config, defaults = dict(scheduler.config), _defaults(stock)
    for option in config.pop("_use_default_values", ()):
        if option in defaults and np.array_equal(config[option], defaults[option]):
            del config[option]
    return config
