"""Stores that are reached through a client: a call that only reads is made, and any other is held back.

Holding back their HTTP requests would be safe too, but an upload of several steps needs answers that fit each other.
"""

import copy
import inspect
import io
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from batchfit._compat.clients import BOTOCORE_CALL
from batchfit.protection.patching import Handler, Handlers, unguarded
from batchfit.protection.stand_in import hold_back, is_from_stand_in, muted
from batchfit.protection.view import View
from batchfit.protection.web import is_allowed_host

Function = Callable[..., Any]

# A method that nobody here has heard of counts as a write.
_READING_METHOD = re.compile(
    r"(get|list|search|fetch|inspect|parse|read|load|download|verify|iter|wait|scan)(_.*)?|.*_(info|exists|download)"
    r"|resolve_revision|whoami|auth_check|run_as_future"
)
_READING_AWS_OPERATION = re.compile(
    r"Get|BatchGet|List|Head|Describe|Select|Query|Scan|AssumeRole|Decrypt|CreateToken$"
)
_FSSPEC_WRITES = {
    *("put", "put_file", "pipe", "pipe_file", "touch", "mkdir", "makedirs", "rmdir", "rm", "rm_file"),
    *("mv", "mv_file", "copy", "cp_file", "chmod", "setxattr", "merge"),
}
# These end in Python's own file functions, or in another file system, which is then asked in its turn.
_FSSPEC_LOCAL = {"file", "local", "memory", "zip", "tar", "dir", "simplecache", "filecache", "blockcache", "cached"}


def reads_only(library: str) -> Handler:
    """For every public method of a client."""
    mute = muted(library)

    def handler(view: View, original: Function, *arguments: object, **named: object) -> object:
        is_read = _READING_METHOD.fullmatch(original.__name__) and not is_from_stand_in(*arguments, *named.values())
        return original(*arguments, **named) if is_read else mute(view, original)

    return handler


def _call_aws(view: View, original: Function, client: Any, operation: str, parameters: dict[str, Any]) -> object:
    service = client.meta.service_model
    if _READING_AWS_OPERATION.match(operation):
        with unguarded():  # many of these are POSTs
            return original(client, operation, parameters)
    is_question = service.operation_model(operation).http["method"] == "POST" and service.service_name != "s3"
    if is_question and is_allowed_host(view, client.meta.endpoint_url):
        return original(client, operation, parameters)
    target = "/".join(str(parameters[name]) for name in ("Bucket", "Key") if name in parameters)
    return hold_back(view, f"s3://{target}" if target else f"AWS {service.service_name}: {operation}")


def _transfer_from_python(_: View, original: Function, client: object, config: Any, *rest: Any, **named: Any) -> object:
    """On some machines boto3 would hand the transfer to a C library."""
    config = copy.copy(config)
    config.preferred_transfer_client = "classic"
    return original(client, config, *rest, **named)


def _fsspec_attribute(view: View, original: Function, file_system: Any, name: str) -> object:
    """Each file system has methods of its own, and an asynchronous one sets them on the instance."""
    found = original(file_system, name)
    if name != "open" and name.removeprefix("_") not in _FSSPEC_WRITES:
        return found
    protocol = file_system.protocol if isinstance(file_system.protocol, str) else file_system.protocol[0]
    if protocol in _FSSPEC_LOCAL:
        return found
    if name == "open":
        return partial(_open_remote, view, protocol, found)
    hold = partial(_hold_remote, view, protocol, 1 if name.lstrip("_").startswith(("put", "mv", "cop", "cp")) else 0)

    async def hold_later(*arguments: object, **named: object) -> None:
        hold(*arguments, **named)

    return hold_later if inspect.iscoroutinefunction(found) else hold


def _hold_remote(view: View, protocol: str, position: int, *arguments: object, **named: object) -> None:
    target = str([*arguments, *named.values(), "", ""][position]).rpartition("://")[2].rpartition("@")[2]
    view.note(f"{protocol}://{target.partition('?')[0]}", "A trial cannot read back what it would have stored there.")


def _open_remote(
    view: View, protocol: str, original: Function, path: str, mode: str = "rb", *rest: Any, **named: Any
) -> object:
    if "r" in mode and "+" not in mode:
        return original(path, mode, *rest, **named)
    _hold_remote(view, protocol, 0, path)
    discarded = _Discarded()
    return discarded if "b" in mode else io.TextIOWrapper(discarded, encoding="utf-8")


class _Discarded(io.BytesIO):
    """With what fsspec's transactions ask of a file."""

    def commit(self) -> None:
        pass

    discard = commit


def _is_remote_for_arrow(path: object, file_system: object) -> bool:
    """Arrow has clients of its own, in C++."""
    kind = getattr(file_system, "type_name", "local")
    if kind == "subtree":
        return _is_remote_for_arrow(path, getattr(file_system, "base_fs", None))
    is_address = isinstance(path, str) and "://" in path and not path.startswith("file:")
    return is_address or (kind != "local" and not kind.startswith("py::"))


def _write_parquet(
    view: View, original: Function, writer: object, where: object, schema: object, *rest: Any, **named: Any
) -> None:
    file_system = rest[0] if rest else named.get("filesystem")
    if _is_remote_for_arrow(where, file_system):
        _hold_remote(view, getattr(file_system, "type_name", None) or str(where).partition(":")[0], 0, where)
        where = sys.modules["pyarrow"].MockOutputStream()
        rest = ()
        named = named | {"filesystem": None}
    original(writer, where, schema, *rest, **named)


def _write_dataset(view: View, original: Function, data: object, base_dir: Any, **named: Any) -> None:
    if _is_remote_for_arrow(os.fspath(base_dir), named.get("filesystem")):
        _hold_remote(view, "arrow", 0, base_dir)
    else:
        original(data, base_dir, **named)


PUBLIC = "[a-z].*"
HANDLERS: Handlers = {
    "botocore.client": {f"BaseClient:{BOTOCORE_CALL}": _call_aws},
    "boto3.s3.transfer": {"create_transfer_manager": _transfer_from_python},
    "fsspec.spec": {"AbstractFileSystem:__getattribute__": _fsspec_attribute},
    "pyarrow.parquet": {"ParquetWriter:__init__": _write_parquet},
    "pyarrow.dataset": {"write_dataset": _write_dataset},
    "huggingface_hub.hf_api": {f"HfApi:{PUBLIC}": reads_only("Hugging Face Hub")},
    "smtplib": {"SMTP:sendmail": muted("mail")},
    "ftplib": {"FTP:stor.*|delete|rename|mkd|rmd": muted("FTP")},
}
