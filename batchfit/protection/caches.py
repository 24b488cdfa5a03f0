"""The caches that trials may really write, since the real run would fill them anyway."""

import contextlib
import getpass
import os
import re
import sys
import tempfile

_NVIDIA_DRIVER = "/dev/nvidiactl"
_CACHE_VARIABLES = (
    "TORCH_HOME TORCH_EXTENSIONS_DIR PYTORCH_KERNEL_CACHE_PATH TRITON_CACHE_DIR CUDA_CACHE_PATH CUPY_CACHE_DIR "
    "HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE HF_XET_CACHE HF_ASSETS_CACHE "
    "CCACHE_DIR UV_CACHE_DIR"
)


def compile_cache() -> str:
    """Inductor's, by its own rule."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def prepare_caches(creates: bool) -> list[str]:
    """``creates`` the usual ones, as the kernel lets writes through only to what exists."""
    home = os.path.expanduser("~")
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    created = [os.path.join(shared, name) for name in ("torch", "torch_extensions", "huggingface")]
    created += [compile_cache(), os.path.join(os.environ.get("TRITON_HOME", home), ".triton")]
    created += map(os.path.expanduser, filter(None, map(os.environ.get, _CACHE_VARIABLES.split())))
    if os.path.exists(_NVIDIA_DRIVER):  # the driver keeps the kernels that it compiles, as for cuDNN's attention
        created.append(os.path.join(home, ".nv"))
    if hub := sys.modules.get("torch.hub"):
        created.append(hub.get_dir())
    for folder in created if creates else ():
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    others = [os.path.join(home, name) for name in (".nv", ".cupy", ".ccache")]
    others += [os.path.join(shared, name) for name in ("ccache", "uv")]
    # People move these to a larger disk, and leave a link.
    models = os.environ.get("HF_HOME") or os.path.join(shared, "huggingface")
    others += [os.path.join(models, name) for name in ("hub", "datasets")]
    return [*created, *filter(os.path.isdir, others)]
