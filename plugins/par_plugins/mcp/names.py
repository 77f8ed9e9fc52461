"""A tool's name on this host depends on its server's name and its own alone, so no rule ever slips to another tool."""

import re
from hashlib import sha256

_DIGESTED = re.compile(r".*_[0-9a-f]{8}")


def tool_name(server: str, tool: str) -> str:
    # A server's part has no doubled or outer underscore, so `mcp__a__*` never matches another server's tools.
    prefix = f"mcp__{_fit(server, re.sub('[^A-Za-z0-9-]+', '_', server), 32, '_')}__"
    return prefix + _fit(tool, re.sub("[^A-Za-z0-9_-]", "_", tool), 64 - len(prefix))


def _fit(name: str, legal: str, room: int, trim: str = "") -> str:
    """A name that had to change gets a digest, and so does one that could be taken for such a name."""
    legal = legal.strip(trim)
    if name == legal and 0 < len(name) <= room and not _DIGESTED.fullmatch(name):
        return name
    return f"{legal[: room - 9].strip(trim) or 'x'}_{sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"
