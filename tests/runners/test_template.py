"""Workers are forks of a template where that is safe, and new interpreters where it is not."""

import contextlib
import os
import sys
import threading
from types import ModuleType

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from batchfit.runners import torch_settings
from batchfit.runners.process.parent import Process
from batchfit.runners.process.template import current, shared_template
from tests.support.small import in_process, in_workers, loss, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")


def describe(parent):
    parent.send(
        "done",
        (psutil.Process().parent().ppid(), os.getcwd(), os.environ.get("MARK"), np.random.rand(), torch.rand(1).item()),
    )
    parent.receive()


def described(template):
    with contextlib.closing(Process(f"{__name__}:describe", template=template)) as process:
        return process.receive(120)[1]


def test_forks_have_the_callers_present_surroundings_and_their_own_random_numbers(in_tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", "late")
    first, second = described(current.get()), described(current.get())
    assert first[0] == second[0] != os.getpid()
    assert first[1:3] == (str(in_tmp_path), "late")
    assert first[3] != second[3] and first[4] != second[4]


def test_a_variable_that_is_read_on_import_gets_a_new_template_and_a_dead_one_a_new_interpreter(monkeypatch):
    enclosing, before = current.get(), set(psutil.Process().children())
    with shared_template() as same:
        assert same is enclosing
    monkeypatch.setenv("MKL_VERBOSE", "0")
    with shared_template() as other:
        (server,) = set(psutil.Process().children()) - before
        server.kill()
        assert described(other)[0] == os.getpid()
    assert current.get() is enclosing


def says_what_is_loaded(parent):
    parent.send("done", {"batchfit.cli.demo", "torch.utils.cpp_extension", "users_module"} & set(sys.modules))
    parent.receive()


def test_the_template_imports_the_libraries_that_a_users_module_would_but_not_that_module(monkeypatch):
    users_module = ModuleType("users_module")
    users_module.library = ModuleType("batchfit.cli.demo")
    users_module.starts_the_driver = ModuleType("torch.utils.cpp_extension")
    monkeypatch.setitem(sys.modules, "users_module", users_module)
    process = Process(f"{__name__}:says_what_is_loaded", [], current.get(), ["users_module"])
    with contextlib.closing(process):
        assert process.receive(120)[1] == {"batchfit.cli.demo"}


def tunables_of(parent):
    parent.send("done", psutil.Process().environ().get("GLIBC_TUNABLES"))
    parent.receive()


def test_steps_that_are_timed_get_no_huge_pages_that_the_real_run_would_lack():
    def tunables(template):
        with contextlib.closing(Process(f"{__name__}:tunables_of", template=template)) as process:
            return process.receive(120)[1]

    with shared_template(real_speed=True) as template:
        assert tunables(template) == os.environ.get("GLIBC_TUNABLES")
    assert "hugetlb=1" in tunables(current.get())


def fork_after_a_library_that_starts_cuda():
    os.mkdir("lightning")
    with open("lightning/__init__.py", "w") as library:
        library.write("import torch; torch.cuda.init()")
    sys.path.insert(0, os.getcwd())
    current.set(None)
    with shared_template() as template:
        return template.fork([0, 1, 2], ["lightning"])


def test_a_template_in_which_cuda_has_started_is_not_forked(gpu):
    assert gpu.run(2048, fork_after_a_library_that_starts_cuda) is None


def test_a_setting_that_cannot_be_read_or_sent_is_named(monkeypatch):
    def unreadable():
        raise RuntimeError("no")

    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", unreadable)
    with torch._dynamo.config.patch(reorderable_logging_functions={threading.Lock()}):
        warnings = " ".join(in_workers(target_batch_size=4).warnings)
    assert "attention fast path, torch._dynamo.config.reorderable_logging_functions" in warnings


NEW_PRECISION = """
    import torch
    from tests.support.small import in_workers, loss

    def step(model, batch):
        assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == ("tf32", "ieee")
        return loss(model, batch)

    torch.backends.fp32_precision = "tf32"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    print(in_workers(step=step, target_batch_size=4).warnings)
"""


@pytest.mark.skipif(not torch_settings._has_precision_settings(), reason="needs torch 2.9")
def test_the_newer_precision_settings_travel(tmp_path):
    assert run_script(tmp_path, NEW_PRECISION).strip() == "[]"


def test_an_in_process_search_neither_sees_other_threads_nor_leaves_its_hooks():
    def step(model, batch):
        thread = threading.Thread(target=lambda: other.to("cpu")(torch.ones(500)).sum().backward())
        thread.start()
        thread.join()
        return loss(model, batch)

    def patched():
        return torch.autograd.backward, nn.Module.to, torch.amp.GradScaler.step, torch.optim.Optimizer.__init__

    other, before = nn.Linear(500, 500), patched()
    assert in_process(step=step, target_batch_size=4).memory.weights_bytes == 4 * (5 * 8 + 9 * 3)
    assert patched() == before
    assert not nn.modules.module._global_forward_pre_hooks
