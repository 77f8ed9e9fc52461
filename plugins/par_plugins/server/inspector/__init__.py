"""The inspector: a page of static files that reads and drives a host through the JSON API."""

from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

# Stated here because `mimetypes` asks the system, and some systems call a script plain text.
TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": POLICY,
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}


def routes() -> list[Route]:
    """The page and its files. They hold no data, so they need no token."""
    return [Route(path, _serve, include_in_schema=False) for path in ("/", "/inspector/{name}")]


@cache
def _files() -> dict[str, bytes]:
    folder = files(__name__) / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir() if PurePosixPath(file.name).suffix in TYPES}


async def _serve(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in _files():
        raise HTTPException(404)
    return Response(_files()[name], media_type=TYPES[PurePosixPath(name).suffix], headers=HEADERS)
