"""Backends that this machine lacks. XLA runs for real where torch-xla is installed; MPS is checked against a mock."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from batchfit.devices.backends import open_device
from batchfit.devices.base import DeviceSpec, Peak
from batchfit.devices.caching import CachingDevice
from batchfit.devices.xpu import XpuDevice
from tests.support.small import in_workers, loss


def test_xla_runs_each_step_and_reports_unknown_figures_as_unknown(monkeypatch):
    pytest.importorskip("torch_xla")
    monkeypatch.setenv("PJRT_DEVICE", "CPU")

    def step(model, batch):
        from torch_xla.debug import metrics

        assert batch[0].device.type == model[0].weight.device.type == "xla"
        executed = (metrics.metric_data("ExecuteTime") or (0,))[0]
        assert executed > getattr(model, "executed", -1), "the last step's graph was never run"
        model.executed = executed
        # Lazily, this costs nothing; it fails only at the step boundary.
        model.kept = torch.ones(1 << 20, 1 << 20, device="xla") + batch[0].sum() if len(batch[0]) > 8 else None
        return loss(model, batch)

    result = in_workers(step=step, device="xla", mode="power")
    assert (result.batch_size, result.limited_by) == (8, "memory")
    assert result.peak_bytes is result.budget_bytes is None
    assert any("margin could not be applied" in warning for warning in result.warnings)


def test_mps_is_capped_by_a_share_of_the_recommended_size_and_has_no_peak(monkeypatch):
    fractions = []
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", fractions.append)
    device = open_device(DeviceSpec("mps", memory_limit=800))
    device.cap(device.budget_bytes())
    assert fractions == [0.8]
    assert device.take_peak().reserved_bytes is None


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_the_shared_backend_calls_what_each_api_has_with_arguments_that_it_takes(kind, monkeypatch):
    api = create_autospec(getattr(torch, kind))
    reserved, requested = ({"all": {"peak": 700, "current": current}} for current in (1000, 500))
    api.memory_stats_as_nested_dict.return_value = {"reserved_bytes": reserved, "requested_bytes": requested}
    api.mem_get_info.return_value, api.memory_reserved.return_value = (3000, 8000), 1000
    api.get_per_process_memory_fraction.return_value = 0.75
    backend = type("Backend", (CachingDevice,), {"api": api})
    device = backend(DeviceSpec(f"{kind}:1", caller=backend.caller_view(f"{kind}:1")))
    device.cap(device.budget_bytes())
    device.finish_step()
    device.set_baseline()
    api.set_per_process_memory_fraction.assert_called_once_with(0.5, 1)
    assert (device.take_peak(), device.tensor_bytes(), device.retry_count()) == (Peak(700, 700), 500, 0)


@pytest.mark.parametrize(("ratio", "budget", "afterwards"), [(None, 1000, 1.7), ("0.5", 500, 0.5), ("0.0", 1000, 0.0)])
def test_mps_keeps_the_users_own_watermark(monkeypatch, ratio, budget, afterwards):
    fractions = []
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", fractions.append)
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio or "")
    device = open_device(DeviceSpec("mps"))
    device.cap(None)
    assert (device.budget_bytes(), fractions) == (budget, [afterwards])


def test_xpu_needs_neither_counts_of_blocks_nor_the_drivers_figures(monkeypatch):
    api = create_autospec(torch.xpu)
    figures = {"all": {"peak": 700, "current": 500}}
    api.memory_stats_as_nested_dict.return_value = {"reserved_bytes": figures, "requested_bytes": figures}
    api.mem_get_info.side_effect = RuntimeError("The device doesn't support querying the available free memory.")
    api.get_device_properties.return_value = SimpleNamespace(total_memory=8000)
    api.memory_reserved.return_value, api.memory_allocated.return_value = 1000, 512
    api.get_per_process_memory_fraction.return_value = 1.0
    monkeypatch.setattr(XpuDevice, "api", api)
    device = XpuDevice(DeviceSpec("xpu:0", caller=XpuDevice.caller_view("xpu:0")))
    assert (device.kept_bytes(), device.budget_bytes()) == (512, 7000)
