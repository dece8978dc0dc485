"""Give a sampling pipeline its own schedulers, so that the user's are never modified."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ganeval.integrations._diffusers_scheduler_names import SchedulerName, create_scheduler


def is_scheduler(component: Any) -> bool:
    return hasattr(component, "set_timesteps")


def copy_scheduler(scheduler: Any) -> Any:
    """Copy a scheduler, because sampling overwrites its state.

    `from_config` would lose later `register_to_config` calls, and assigned attributes such as rescaled betas.
    """
    # A multistep solver may hold model outputs that are part of an autograd graph, which deepcopy rejects.
    tensors = [leaf for leaf in tree_leaves(vars(scheduler)) if isinstance(leaf, Tensor)]
    memo = {id(tensor): tensor.detach().clone() for tensor in tensors}
    return copy.deepcopy(scheduler, memo)


class SchedulerCopier:
    """Copies the user's schedulers for each batch, since training scripts reconfigure or replace them in the loop.

    If `pipeline` was loaded with copies of the user's objects, `user_components` holds the originals. With
    `scheduler_name`, the main scheduler is converted to that one.
    """

    def __init__(self, pipeline: Any, user_components: Mapping[str, Any], scheduler_name: SchedulerName | None) -> None:
        self._scheduler_name = scheduler_name
        self._pipeline = pipeline
        self._names = [name for name, component in pipeline.components.items() if is_scheduler(component)]
        self._user_schedulers = {name: user_components[name] for name in self._names if name in user_components}

        # A pipeline's constructor corrects settings such as clip_sample, and every later copy needs the same.
        self._config_overrides = {}
        for name, scheduler in self._user_schedulers.items():
            loaded_config = getattr(pipeline, name).config
            self._config_overrides[name] = {
                key: value for key, value in loaded_config.items() if repr(value) != repr(scheduler.config.get(key))
            }

    def copy_to(self, sampling_pipeline: Any) -> None:
        for name in self._names:
            scheduler = copy_scheduler(self._user_schedulers.get(name, getattr(self._pipeline, name)))
            if overrides := self._config_overrides.get(name):
                scheduler.register_to_config(**overrides)
            if name == "scheduler" and self._scheduler_name:
                scheduler = create_scheduler(self._scheduler_name, scheduler)
            setattr(sampling_pipeline, name, scheduler)
