"""Run functions on a GPU with a given amount of memory, each in a new process.

The processes are forks of a server that has done the slow imports and has never touched CUDA.
"""

import contextlib
import fcntl
import gc
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from functools import cache
from pathlib import Path

from batchfit.runners.process.template import shared_template
from tests.support.program_template import program_template

ROOT = Path(__file__).parents[2]
MIB = 1 << 20
_EMULATED_CONTEXT_MIB, _EMULATED_OVERHEAD_MIB = 300, 318
# Through the driver, since importing torch takes seconds.
_HOLD = """
import ctypes, sys
from ctypes import byref, c_size_t, c_void_p
driver, context, free = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_size_t()
device, mib, leaving_mib = map(int, sys.argv[1:])
assert not driver.cuInit(0) and not driver.cuDevicePrimaryCtxRetain(byref(context), device)
assert not driver.cuCtxSetCurrent(context) and not driver.cuMemGetInfo_v2(byref(free), byref(c_size_t()))
count = mib << 20 or free.value - (leaving_mib << 20)
assert count <= 0 or not driver.cuMemAlloc_v2(byref(c_void_p()), c_size_t(count))
print(flush=True)
sys.stdin.read()
"""


@cache
def has_real_gpu():
    return subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode == 0


def why_no_gpu():
    has_headers = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include/driver_types.h").exists()
    if (has_headers and shutil.which("g++") and sys.platform == "linux") or has_real_gpu():
        return None
    return "there is no GPU, and the emulated one needs Linux, g++ and a CUDA 13 build of torch"


class Gpu:
    """``is_sliced``: of a real one, tests take a slice each, in place of taking turns."""

    def __init__(self, is_sliced=False):
        self.is_emulated = not has_real_gpu()
        self.is_sliced = is_sliced and not self.is_emulated
        self.context_mib = _EMULATED_CONTEXT_MIB
        self._extra_mib = 0

    def __enter__(self):
        prefix = [str(ROOT / "tests/emulated_gpu/run"), "--count", "2", "--"] if self.is_emulated else []
        if self.is_sliced:
            prefix = [str(ROOT / "tests/sliced_gpu/run")]
        self._server = subprocess.Popen(
            [*prefix, sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env={**os.environ, "TORCH_CPP_LOG_LEVEL": "ERROR", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
        )
        self._server.stdout.readline()
        if not self.is_emulated:
            # Tests state their memory for the emulated GPU. A real one gets more, to leave tensors the same room.
            self.context_mib, overhead_mib = self.run(4096, _context_and_overhead, 4096)
            self._extra_mib = overhead_mib - _EMULATED_OVERHEAD_MIB
        return self

    def __exit__(self, *_):
        self._server.stdin.close()
        self._server.wait()
        self._server.stdout.close()

    def run(self, memory_mib, function, *arguments, **named):
        pickle.dump((memory_mib + self._extra_mib, pickle.dumps((function, arguments, named))), self._server.stdin)
        self._server.stdin.flush()
        value, error, text = pickle.loads(pickle.load(self._server.stdout))
        if error:
            raise error from RuntimeError(text)
        return value

    def survives(self, memory_mib, function, *arguments):
        try:
            self.run(memory_mib, function, *arguments)
        except RuntimeError as error:
            if "out of memory" not in str(error) and "65535" not in str(error):
                raise
            return False
        return True


def _context_and_overhead(memory_mib):
    """The second has the kernels and cuBLAS's workspaces of a training step too."""
    import torch

    context_mib = memory_mib - torch.cuda.mem_get_info()[0] // MIB
    torch.nn.Linear(64, 64).cuda()(torch.ones(64, 64, device="cuda")).sum().backward()
    room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return context_mib, memory_mib - room // MIB


@contextlib.contextmanager
def another_process_holding(mib=None, leaving_mib=None, device=0):
    """Holds that much and a context, or all but that much."""
    command = [sys.executable, "-IS", "-c", _HOLD, str(device), str(mib or 0), str(leaving_mib or 0)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield


@contextlib.contextmanager
def _device_with(memory_mib):
    for variable in ("EMULATED_GPU_BYTES", "SLICED_GPU_BYTES"):
        if variable in os.environ:
            os.environ[variable] = str(memory_mib * MIB)
            yield
            return
    import torch

    # Tests take turns on a real GPU.
    with open(Path(tempfile.gettempdir(), "batchfit-tests.lock"), "w") as lock, contextlib.ExitStack() as holders:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for index in range(min(2, torch.cuda.device_count())):
            holders.enter_context(another_process_holding(leaving_mib=memory_mib, device=index))
        yield


def _answer(memory_mib, call):
    import torch

    try:
        function, arguments, named = pickle.loads(call)
        torch.manual_seed(0)  # near the limit, whether a size fits depends on the shuffle
        with _device_with(memory_mib), tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            return pickle.dumps((function(*arguments, **named), None, ""))
    except BaseException as error:
        return pickle.dumps((None, error, traceback.format_exc()))


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answers.write(b"ready\n")
    answers.flush()
    import lightning  # noqa: F401
    import torch._dynamo  # noqa: F401

    gc.freeze()
    while sys.stdin.buffer.peek(1):
        memory_mib, call = pickle.load(sys.stdin.buffer)
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(_answer(memory_mib, call), pipe)
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading, "rb") as pipe:
            died = pickle.dumps((None, RuntimeError("the process died"), ""))
            pickle.dump(pickle.load(pipe) if pipe.peek(1) else died, answers)
        os.waitpid(child, 0)
        answers.flush()


if __name__ == "__main__":
    with shared_template():
        program_template()
        _serve()
