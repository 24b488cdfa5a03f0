"""One change to a run. Its fields of code are both what is printed and what trials execute."""

from dataclasses import dataclass, field

from batchfit.core.records import ChangeName


@dataclass(frozen=True)
class Change:
    name: ChangeName
    cost: str  # other than time
    imports: tuple[str, ...] = ()
    allocator_settings: str = ""
    selection_code: str = ""  # makes ``kept``, by reading all the data
    kept: tuple[int, ...] = field(default=(), repr=False)  # what that gave, so that no trial reads it all again
    loader_code: str = ""  # makes ``loader`` from ``loader`` and ``kept``
    model_code: str = ""  # changes ``model`` in place
    optimizer_code: str = ""  # makes ``optimizer`` from ``model``, or from the old ``optimizer``
    precision: str | None = None
    loop: str | None = None
    obstacle: str = ""  # why it cannot be checked

    def execute(self, code: str, /, **names: object) -> dict[str, object]:
        exec(compile("\n".join([*self.imports, code]), f"<{self.name}>", "exec"), names)
        return names
