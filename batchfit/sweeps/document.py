"""Read a YAML or JSON file as people save it, safely and within limits."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes

from batchfit.core.errors import InputError

MOST_BYTES = 1 << 20  # a larger file is not a sweep, and was named by mistake
MOST_DEPTH = 32  # an alias can contain itself
MOST_NODES = 100_000  # with aliases expanded
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        lines: dict[str, int] = {}
        for key, _ in node.value if not hasattr(node, "merged") else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    raise InputError(
                        f"line {key.start_mark.line + 1}: the key {key.value!r} is already on line {lines[key.value]}. "
                        "Remove one, or check the indentation."
                    )
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Merging puts the anchor's keys beside those that override them, which are no duplicates.
        node.merged = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


# YAML 1.1 reads 1e-5 as text, and 2024-01-01 as a date that JSON cannot hold.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise InputError("is larger than the limit of 1 MiB.")
    # Pasted from a chat or a README. The fence's lines stay, empty, so that errors give the right line.
    return re.sub(r"(?s)\A(\s*)```\w*(.*\n)```\s*\Z", r"\1\2", _decode(data))


def read_document(path: Path) -> object:
    text = read_text(path)
    try:
        return _parse_json(text) if path.suffix.lower() == ".json" else _parse_yaml(text)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{where}{error.problem}. Check the indentation, which must be spaces.") from None
    except json.JSONDecodeError as error:
        is_comment = text.startswith(("//", "/*"), error.pos)
        raise InputError(
            f"line {error.lineno} is not JSON: {'remove the comment' if is_comment else error.msg}."
        ) from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"is not YAML or JSON text: {error}") from None


def unquoted(value: Any) -> Any:
    """A number, if the value is one in quotes. A leading zero marks a name, such as "007"."""
    if isinstance(value, str) and len(value) < 40 and _NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return value


def _decode(data: bytes) -> str:
    text = str(from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best() or "")
    # Pasting from a web page or a chat turns spaces into non-breaking ones, which YAML takes for part of a key.
    return text.replace("\u00a0", " ").rstrip("\x1a")


def _parse_json(text: str) -> object:
    def without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if key in found:
                raise InputError(f"the key {key!r} appears twice in one object.")
            found[key] = value
        return found

    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"?|[\[\]{}]', text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > MOST_DEPTH:
            raise InputError(f"is nested deeper than the limit of {MOST_DEPTH} levels.")
    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        try:
            return _parse_yaml(text)  # a trailing comma or a comment
        except yaml.YAMLError:
            raise error from None


def _parse_yaml(text: str) -> object:
    _check_limits(text)
    documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    if len(documents) != 1:
        raise InputError("is empty." if not documents else f"holds {len(documents)} documents; a sweep is one.")
    return documents[0]


def _check_limits(text: str) -> None:
    """On the event stream, so before anything is built or any alias followed."""
    anchored: dict[str, tuple[int, int]] = {}  # nodes, height
    open_nodes: list[list[Any]] = []  # anchor, nodes before it, deepest level inside
    nodes = 0
    for event in yaml.parse(text, _Loader):
        line = event.start_mark.line + 1 if event.start_mark else 0
        depth = len(open_nodes)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise InputError(f"line {line}: the alias *{event.anchor} is undefined, or refers to itself.")
            nodes = nodes + anchored[event.anchor][0]
            depth = depth + anchored[event.anchor][1]
        elif isinstance(event, yaml.ScalarEvent):
            nodes += 1
            anchored[event.anchor or ""] = 1, 0
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, nodes, depth + 1])
            nodes = nodes + 1
            depth = depth + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = open_nodes.pop()
            anchored[anchor or ""] = nodes - before, depth - len(open_nodes)
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        if depth > MOST_DEPTH:
            raise InputError(f"line {line}: nested deeper than the limit of {MOST_DEPTH} levels.")
        if nodes > MOST_NODES:
            raise InputError(
                f"line {line}: with its aliases expanded, the file passes the limit of {MOST_NODES:,} values."
            )
