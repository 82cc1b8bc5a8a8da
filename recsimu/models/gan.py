"""The module that holds a simulator's networks, and the selection of its device."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor, nn

from recsimu.data.log_statistics import LogStatistics
from recsimu.errors import InputError
from recsimu.features.observer import Observer
from recsimu.models.config import SharedConfig
from recsimu.models.registry import MODELS
from recsimu.models.session_end import SessionEndModel
from recsimu.settings import Settings


class RecSimu(nn.Module):
    """The discriminator and generator of a registered model, and a session-end model if the log has sessions."""

    storage_keys: ClassVar = {"discriminator": "discriminator", "generator": "generator", "session_end": "session_end"}

    def __init__(
        self, observer: Observer, log_statistics: LogStatistics, settings: Settings, config: SharedConfig
    ) -> None:
        super().__init__()
        self.config = config
        spec = MODELS.get_entry(settings.model_name)
        with seed_default_generator(settings.seed):
            self.discriminator = spec.build_discriminator(observer, log_statistics, settings, config)
            self.generator = spec.build_generator(observer, config)
            self.session_end: SessionEndModel | None = None
            if log_statistics.has_sessions:
                self.session_end = SessionEndModel(observer, self.discriminator.members, config.session_end)
        self.to(observer.item_embeddings.device)


@contextmanager
def seed_default_generator(seed: int) -> Iterator[None]:
    """Seed torch's default CPU generator for a block, and restore the caller's state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def create_torch_generator(tensor: Tensor, seed: int) -> torch.Generator:
    """Return a random number generator on the device of `tensor`."""
    return torch.Generator(tensor.device).manual_seed(seed)


def resolve_device(name: str) -> torch.device:
    """Return the device `name`. `auto` tries the current GPU, then the other GPUs, then the CPU."""
    if name == "cpu":
        return torch.device(name)
    indexed_gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpus = ["cuda", *indexed_gpus] if indexed_gpus else []
    if name == "auto":
        return torch.device(next(filter(_has_kernels, gpus), "cpu") if torch.cuda.is_available() else "cpu")
    if name not in gpus:
        raise InputError(f"There is no device {name!r} here. Use --device auto or cpu, or cuda with a CUDA GPU.")
    if not _has_kernels(name):
        major, minor = torch.cuda.get_device_capability(name)
        raise InputError(
            f"torch has no kernels for device {name!r}, whose compute capability is {major}.{minor}. "
            "Use --device cpu, or install a torch build for that GPU."
        )
    return torch.device(name)


def _has_kernels(gpu: str) -> bool:
    """A binary (`sm_`) runs on later minor versions of its compute capability; PTX (`compute_`) on all later ones."""
    capability = torch.cuda.get_device_capability(gpu)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A ROCm build lists no CUDA targets.
    return not targets or any(
        capability >= (int(major), int(minor)) and (kind == "compute" or capability[0] == int(major))
        for kind, major, minor in targets
    )
