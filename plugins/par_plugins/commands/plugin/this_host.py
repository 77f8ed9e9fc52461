"""The running par-host, in a form that an installer takes. A checkout and an installed wheel look alike from here."""

import base64
import hashlib
import re
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import importlib_metadata


def unique_version() -> str:
    """This version with a random local label, which requirements ignore and no index can offer."""
    return f"{importlib_metadata.version('par-host').partition('+')[0]}+check{uuid4().hex[:12]}"


def pack(folder: Path, version: str) -> Path:
    """Write a wheel of the very files that this process imports."""
    host = importlib_metadata.distribution("par-host")
    contents = {}
    for name in (host.read_text("top_level.txt") or "").split():
        if (spec := find_spec(name)) and spec.origin:
            origin = Path(spec.origin)
            root = origin.parent if spec.submodule_search_locations else origin
            for path in (root, *root.rglob("*")):
                if path.is_file() and "__pycache__" not in (inner := path.relative_to(root.parent)).parts:
                    contents[inner.as_posix()] = path.read_bytes()
    metadata = ["Metadata-Version: 2.1", "Name: par-host", f"Version: {version}"]
    metadata += [
        f"Provides-Extra: {extra}" for extra in importlib_metadata.metadata("par-host").get_all("Provides-Extra", [])
    ]
    metadata += [f"Requires-Dist: {requirement}" for requirement in host.requires or ()]
    info = f"par_host-{version}.dist-info"
    contents[f"{info}/METADATA"] = "\n".join([*metadata, ""]).encode()
    contents[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: par\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    contents[f"{info}/entry_points.txt"] = (host.read_text("entry_points.txt") or "").encode()
    record = [f'"{name}",sha256={_digest(data)},{len(data)}\n' for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    wheel = folder / f"par_host-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return wheel


def pins() -> list[str]:
    """`name==version` for all that par-host and its `testing` extra need, as far as it is installed here."""
    versions: dict[str, str] = {}
    waiting = ["par-host"]
    while waiting:
        if (name := re.sub(r"[-_.]+", "-", waiting.pop()).lower()) not in versions:
            with suppress(importlib_metadata.PackageNotFoundError):
                found = importlib_metadata.distribution(name)
                versions[name] = found.version
                for requirement in found.requires or ():
                    extra = re.search(r"extra *== *['\"](.*?)['\"]", requirement)
                    if not extra or (name, extra[1]) == ("par-host", "testing"):
                        waiting.append(re.split(r"[^\w.-]", requirement)[0])
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != "par-host"]


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
