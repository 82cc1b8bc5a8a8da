"""The device of a trial on a Ray worker."""

from recsimu.settings import Settings


def get_worker_settings(settings: Settings) -> Settings:
    """Return `settings` without the index of a `cuda:N` device.

    The index refers to the driver's GPUs. Ray assigns each task one GPU, which the task sees as device 0.
    """
    return settings.model_copy(update={"device": "cuda"}) if settings.device.startswith("cuda:") else settings
