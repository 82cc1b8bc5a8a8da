"""Device selection, with torch's GPU queries mocked."""

import pytest
import torch

from recsimu.errors import InputError
from recsimu.models.gan import resolve_device

BINARY_TARGETS = ["sm_75", "sm_86", "sm_100"]


def mock_gpus(monkeypatch, capabilities, architectures):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda name: capabilities[torch.device(name).index or 0])


@pytest.mark.parametrize(
    ("capabilities", "architectures", "expected"),
    [
        ([], BINARY_TARGETS, "cpu"),
        ([(6, 1)], BINARY_TARGETS, "cpu"),
        ([(7, 0)], BINARY_TARGETS, "cpu"),
        ([(8, 9)], BINARY_TARGETS, "cuda"),
        ([(10, 3)], BINARY_TARGETS, "cuda"),
        ([(12, 0)], BINARY_TARGETS, "cpu"),
        ([(12, 0)], [*BINARY_TARGETS, "compute_100"], "cuda"),
        ([(6, 1), (7, 5)], BINARY_TARGETS, "cuda:1"),
        ([(9, 0)], ["gfx90a"], "cuda"),
    ],
)
def test_auto_skips_gpus_without_kernels(monkeypatch, capabilities, architectures, expected):
    mock_gpus(monkeypatch, capabilities, architectures)
    assert resolve_device("auto") == torch.device(expected)


def test_an_explicit_gpu_without_kernels_is_rejected(monkeypatch):
    mock_gpus(monkeypatch, [(6, 1)], BINARY_TARGETS)
    with pytest.raises(InputError, match=r"compute capability is 6\.1"):
        resolve_device("cuda")


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "tpu"])
def test_a_missing_device_is_rejected(monkeypatch, name):
    mock_gpus(monkeypatch, [], BINARY_TARGETS)
    with pytest.raises(InputError, match=f"no device '{name}'"):
        resolve_device(name)
