"""The GPUs that can be named. docs/estimates.md gives the sources of the figures."""

import difflib
import re
from dataclasses import dataclass

from batchfit.core.communicator import communicator_bytes
from batchfit.core.errors import InputError
from batchfit.core.units import GIB, KIB, MIB, format_bytes, parse_bytes
from batchfit.report import estimates as prose

# With the context, this is the margin's absolute part. It shrinks for amounts far below a real card's.
_WORKSPACE_BYTES, _MOST_WORKSPACE_SHARE = 128 * MIB, 1 / 16  # cuDNN's, which no trace shows


@dataclass(frozen=True)
class Gpu:
    name: str
    usable_bytes: int  # the total that PyTorch reports
    context_bytes: int
    capability: tuple[int, int]

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_flash_attention(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def prefers_cudnn_attention(self) -> bool:
        return self.capability[0] in (9, 10)

    @property
    def widest_trained_flash_head(self) -> int:
        """Cards with less shared memory cannot run the backward pass of the widest."""
        return 192 if self.capability in ((8, 6), (8, 9), (12, 0)) else 256

    @property
    def cublas_bytes(self) -> int:
        """PyTorch's default workspace."""
        return 32 * MIB if self.capability >= (9, 0) else 8 * MIB + 128 * KIB

    def nccl_bytes(self, world_size: int) -> int:
        return communicator_bytes(self.usable_bytes) if world_size > 1 else 0

    def room_bytes(self, memory_limit: int | None, world_size: int) -> int:
        """What PyTorch's allocator may reserve."""
        room = self.usable_bytes - self.context_bytes - self.nccl_bytes(world_size)
        return min(room, memory_limit or room)

    def budget_bytes(self, memory_limit: int | None, world_size: int) -> int:
        """What the traced allocations may reserve."""
        room = self.room_bytes(memory_limit, world_size)
        return room - min(_WORKSPACE_BYTES, int(_MOST_WORKSPACE_SHARE * room))


_SMALL, _LARGE, _HOPPER = 320, 512, 768  # contexts in MiB. They grow with the number of multiprocessors.
# The model, its memory as it is sold, the MiB that PyTorch reports, the context, and the compute capability.
# Workstation cards are taken with ECC on, as rented ones have it, which costs their GDDR6 a sixteenth.
_TABLE = [
    ("T4", 16, 14930, _SMALL, (7, 5)),
    ("V100", 16, 16130, _LARGE, (7, 0)),
    ("V100", 32, 32510, _LARGE, (7, 0)),
    ("A10", 24, 22589, _LARGE, (8, 6)),
    ("A10G", 24, 22587, _LARGE, (8, 6)),
    ("A30", 24, 24076, _LARGE, (8, 0)),
    ("A40", 48, 45404, _LARGE, (8, 6)),
    ("A100", 40, 40326, _LARGE, (8, 0)),
    ("A100", 80, 81039, _LARGE, (8, 0)),
    ("L4", 24, 22563, _SMALL, (8, 9)),
    ("L40", 48, 45386, _LARGE, (8, 9)),
    ("L40S", 48, 45589, _LARGE, (8, 9)),
    ("H100", 80, 81079, _HOPPER, (9, 0)),
    ("H100 NVL", 94, 95232, _HOPPER, (9, 0)),
    ("H200", 141, 143156, _HOPPER, (9, 0)),
    ("B200", 180, 182620, _HOPPER, (10, 0)),
    ("RTX 2080 Ti", 11, 11019, _SMALL, (7, 5)),
    ("RTX 3060", 12, 11910, _SMALL, (8, 6)),
    ("RTX 3070", 8, 7692, _SMALL, (8, 6)),
    ("RTX 3080", 10, 9740, _SMALL, (8, 6)),
    ("RTX 3090", 24, 24259, _LARGE, (8, 6)),
    ("RTX 4060", 8, 7688, _SMALL, (8, 9)),
    ("RTX 4060 Ti", 8, 7688, _SMALL, (8, 9)),
    ("RTX 4060 Ti", 16, 15880, _SMALL, (8, 9)),
    ("RTX 4070", 12, 11782, _SMALL, (8, 9)),
    ("RTX 4070 Ti", 12, 11782, _SMALL, (8, 9)),
    ("RTX 4080", 16, 15876, _LARGE, (8, 9)),
    ("RTX 4090", 24, 24074, _LARGE, (8, 9)),
    ("RTX 5070", 12, 11727, _SMALL, (12, 0)),
    ("RTX 5070 Ti", 16, 15803, _LARGE, (12, 0)),
    ("RTX 5080", 16, 15803, _LARGE, (12, 0)),
    ("RTX 5090", 32, 32094, _HOPPER, (12, 0)),
    ("RTX A4000", 16, 14969, _SMALL, (8, 6)),
    ("RTX A5000", 24, 22563, _LARGE, (8, 6)),
    ("RTX A6000", 48, 45404, _LARGE, (8, 6)),
    ("RTX 6000 Ada", 48, 45386, _LARGE, (8, 9)),
    ("RTX PRO 6000", 96, 97250, _HOPPER, (12, 0)),
]
# Makers, brands and sockets, which change no figure.
_IGNORED = re.compile(
    r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|generation|blackwell|(server|workstation).?edition"
)
_SOLD_MEMORY = re.compile(r"(?<![a-z\d])(\d+)\s*g(?:i?b)?(?![a-z])")
_AMOUNT = re.compile(r"[\d.]+\s*([kmgt](i?b|i)?|b|bytes)")
_SMALL_CARD_BYTES = 16 * GIB  # larger cards have more processors, and so a larger context


def known_gpus() -> list[Gpu]:
    return [gpu for _, _, gpu in _cards()]


def find_gpu(given: object) -> Gpu:
    """By its name, however it is spelt, or as an Ampere card with that amount of memory."""
    if isinstance(given, Gpu):
        return given
    if not isinstance(given, (str, int, float)) or isinstance(given, bool):
        raise InputError(
            f'gpu must be a name such as "A100-80GB", or an amount of memory such as "24GiB", not {given!r}.'
        )
    text = str(given).strip().lower()
    if not isinstance(given, str) or _AMOUNT.fullmatch(text) or re.fullmatch(r"\d{7,}", text):
        return _of_amount(given)
    model = _key(_SOLD_MEMORY.sub("", text))
    sold = {int(amount) for amount in _SOLD_MEMORY.findall(text)}
    same_model = [(amount, gpu) for key, amount, gpu in _cards() if key == model]
    matches = [gpu for amount, gpu in same_model if sold <= {amount}]
    if len(matches) == 1:
        return matches[0]
    close = difflib.get_close_matches(model, {key for key, _, _ in _cards()}, n=3, cutoff=0.4)
    nearest = [gpu for _, gpu in same_model] or [gpu for near in close for key, _, gpu in _cards() if key == near]
    names = ", ".join(repr(gpu.name) for gpu in nearest or known_gpus())
    raise InputError(
        ("gpu={given!r} is ambiguous: it could be any of {names}." if matches else prose.UNKNOWN_GPU).format(
            given=given, names=names
        )
    )


def _of_amount(given: str | float) -> Gpu:
    total = parse_bytes(given, "gpu")
    context = (_SMALL if total <= _SMALL_CARD_BYTES else _LARGE) * MIB
    if total <= context + 32 * MIB:
        raise InputError(
            f"gpu={given!r} leaves no room beside a context of {format_bytes(context)}. For a small budget, use "
            "memory_limit."
        )
    return Gpu(given.strip() if isinstance(given, str) else format_bytes(total), total, context, (8, 0))


def _cards() -> list[tuple[str, int, Gpu]]:
    models = [row[0] for row in _TABLE]
    cards = []
    for model, sold, total, context, level in _TABLE:
        name = f"{model}-{sold}GB" if models.count(model) > 1 else model
        cards.append((_key(model), sold, Gpu(name, total * MIB, context * MIB, level)))
    return cards


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", _IGNORED.sub("", name.lower()))
