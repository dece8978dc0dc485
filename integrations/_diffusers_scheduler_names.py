"""Create a scheduler from its name, with the noise schedule of a model's own scheduler."""

import inspect
import re
from typing import Any, NamedTuple

import torch

KARRAS_SUFFIX = "-karras"
_CLASS_NAMES = {
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "deis": "DEISMultistepScheduler",
    "dpm++-2m": "DPMSolverMultistepScheduler",
    "dpm++-2m-sde": "DPMSolverMultistepScheduler",
    "dpm2": "KDPM2DiscreteScheduler",
    "dpm2-a": "KDPM2AncestralDiscreteScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-a": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "lcm": "LCMScheduler",
    "lms": "LMSDiscreteScheduler",
    "pndm": "PNDMScheduler",
    "unipc": "UniPCMultistepScheduler",
}
_FLOW_CLASS_NAMES = {"euler": "FlowMatchEulerDiscreteScheduler", "heun": "FlowMatchHeunDiscreteScheduler"}
_SOLVER_OPTIONS: dict[str, dict[str, Any]] = {"dpm++-2m-sde": {"algorithm_type": "sde-dpmsolver++"}}
_ALIASES = {"dpm++": "dpm++-2m", "uni-pc": "unipc"}
# These describe how the model was trained. Their defaults differ between scheduler classes.
_TRAINING_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "prediction_type",
    "rescale_betas_zero_snr",
    "clip_sample",
)
# A short name determines the solver, whichever one the model's config selects with these.
_SOLVER_KEYS = (
    "algorithm_type",
    "solver_type",
    "solver_order",
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "use_lu_lambdas",
)
_ALPHA_TOLERANCE = 1e-6  # Some classes replace a terminal alpha of 0 with 2**-24.


class SchedulerName(NamedTuple):
    """A short name such as "euler-a", or a class name. Every spelling of a short name has the same `str`."""

    base_name: str
    uses_karras_sigmas: bool = False

    def __str__(self) -> str:
        return self.base_name + (KARRAS_SUFFIX if self.uses_karras_sigmas else "")


def parse_scheduler_name(name: str) -> SchedulerName:
    """Accept a class name, and the spellings of AUTOMATIC1111 ("DPM++ 2M Karras") and ComfyUI ("euler_ancestral")."""
    if not isinstance(name, str):
        raise TypeError(
            f"scheduler must be a name, got a {type(name).__name__}. Assign a scheduler object to the pipeline, or "
            "pass it in components."
        )
    short_name = re.sub(r"[\s_-]+", "-", name.strip().lower()).replace("dpmpp", "dpm++").replace("ancestral", "a")
    base_name = short_name.removesuffix(KARRAS_SUFFIX)
    base_name = _ALIASES.get(base_name, base_name)
    if base_name in _CLASS_NAMES:
        return SchedulerName(base_name, short_name.endswith(KARRAS_SUFFIX))

    import diffusers

    if name.endswith("Scheduler") and hasattr(diffusers, name):
        return SchedulerName(name)
    raise ValueError(
        f"scheduler must be the name of a diffusers scheduler class, or one of {', '.join(_CLASS_NAMES)}, optionally "
        f"with {KARRAS_SUFFIX}, got {name!r}."
    )


def create_scheduler(name: SchedulerName, original: Any) -> Any:
    """Create the scheduler `name` from the current config of `original`, which is not modified."""
    import diffusers

    class_name = _CLASS_NAMES.get(name.base_name, name.base_name)
    if _is_flow_matching(original):
        class_name = _FLOW_CLASS_NAMES.get(name.base_name, class_name)
    scheduler_class = getattr(diffusers, class_name)
    parameters = inspect.signature(scheduler_class).parameters
    config = {"clip_sample": False} | _extract_config(original)  # By default, DDIM and DDPM would clip latents.
    if name.base_name in _CLASS_NAMES:
        config = {key: value for key, value in config.items() if key not in _SOLVER_KEYS}
        config |= _SOLVER_OPTIONS.get(name.base_name, {})
    if name.uses_karras_sigmas:
        if "use_karras_sigmas" not in parameters:
            raise ValueError(f"scheduler must not end in {KARRAS_SUFFIX} for {class_name}, got {str(name)!r}.")
        config["use_karras_sigmas"] = True

    scheduler = scheduler_class(**{key: value for key, value in config.items() if key in parameters})
    if not _has_same_noise_schedule(scheduler, original):
        raise ValueError(
            f"scheduler must reproduce the noise schedule of the model's {type(original).__name__}, got {str(name)!r}, "
            "which does not. Choose another name, or assign a scheduler object to the pipeline."
        )
    return scheduler


def _extract_config(scheduler: Any) -> dict[str, Any]:
    """Return the settings that another class must adopt.

    `from_config` would drop each key that had its default at construction, even if `register_to_config` changed it.
    """
    parameters = inspect.signature(type(scheduler)).parameters
    config = dict(scheduler.config)
    for key in config.pop("_use_default_values", ()):
        if key in parameters and key not in _TRAINING_KEYS and config[key] == parameters[key].default:
            del config[key]
    return config


def _is_flow_matching(scheduler: Any) -> bool:
    return type(scheduler).__name__.startswith("FlowMatch")


def _has_same_noise_schedule(scheduler: Any, original: Any) -> bool:
    if not hasattr(scheduler, "alphas_cumprod") or not hasattr(original, "alphas_cumprod"):
        return type(scheduler) is type(original) or (_is_flow_matching(scheduler) and _is_flow_matching(original))
    alphas = scheduler.alphas_cumprod.float().cpu()
    original_alphas = original.alphas_cumprod.float().cpu()
    return alphas.shape == original_alphas.shape and torch.allclose(alphas, original_alphas, atol=_ALPHA_TOLERANCE)


def check_pipeline_accepts_scheduler(pipeline: Any, name: SchedulerName) -> None:
    """Refuse the combinations for which diffusers would silently ignore the scheduler, or generate noise."""
    from diffusers import DiffusionPipeline

    pipeline_name = type(pipeline).__name__
    is_combined = any(isinstance(value, DiffusionPipeline) for value in vars(pipeline).values())
    if is_combined or pipeline.components.get("scheduler") is None:
        raise ValueError(
            f"scheduler must be None for {pipeline_name}, which does not sample with its own scheduler component, "
            f"got {str(name)!r}."
        )
    scheduler = create_scheduler(name, pipeline.scheduler)
    if getattr(scheduler, "init_noise_sigma", 1) != 1 and not _scales_latents(pipeline):
        raise ValueError(
            f"scheduler must need no input scaling for {pipeline_name}, as ddim and dpm++ do not, got {str(name)!r}."
        )


def _scales_latents(pipeline: Any) -> bool:
    """Return whether the pipeline's code uses both scaling members of a scheduler. diffusers declares this nowhere."""
    members = [member for cls in type(pipeline).__mro__ for member in vars(cls).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    used_names = {name for function in functions for name in function.__code__.co_names}
    return used_names >= {"init_noise_sigma", "scale_model_input"}
