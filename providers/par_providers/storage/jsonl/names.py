"""Session ids to file names and back. No two ids share a name, even where case or Unicode form is ignored."""

import re
from hashlib import sha256
from urllib.parse import unquote

from par_host import ParError, check_name

SUFFIX = ".session.jsonl"
"""More than `.jsonl`, so that a stray file can be told from a session whose header is gone."""
WAKING = ".waking"
"""The folder with an empty namesake of each session's file that has a `wake_at`."""
_LONGEST = 120
_UNSAFE = re.compile(r"[^a-z0-9_-]|^(?=(?:con|prn|aux|nul|com\d|lpt\d)\Z).")  # the second: Windows' devices
_SHORTENED = re.compile(r"[a-z0-9_%-]+~[0-9a-f]{64}" + re.escape(SUFFIX))


def file_name(session_id: str) -> str:
    stem = _UNSAFE.sub(lambda found: "%" + _utf8(found[0]).hex("%"), session_id)
    if len(stem) > _LONGEST:
        stem = f"{stem[: _LONGEST - 65]}~{sha256(_utf8(session_id)).hexdigest()}"
    return stem + SUFFIX


def is_shortened(name: str) -> bool:
    """Such a name cannot give its id back. The header does, or failing that, the file that `spare_name` names."""
    return "~" in name and bool(_SHORTENED.fullmatch(name))


def spare_name(name: str) -> str:
    return name.removesuffix(SUFFIX) + ".id"


def torn_name(name: str) -> str:
    """The file that keeps what writers have cut off the session's."""
    return name.removesuffix(SUFFIX) + ".torn"


def id_of(name: str, claimed: str | None = None) -> str | None:
    """The id that is stored under this name, if any is. A shortened name can only confirm a claim."""
    session_id = unquote(name.removesuffix(SUFFIX)) if claimed is None else claimed
    try:
        return session_id if file_name(check_name("session id", session_id)) == name else None
    except ParError:
        return None


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
