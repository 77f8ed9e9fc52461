"""`server`: the host over HTTP, as an OpenAI-compatible API, a JSON API and the inspector."""

from importlib.util import find_spec

from par_host import Context, ParError, ServerService, plugin
from par_plugins.server.config import Config


@plugin(
    provides="server",
    protocol=ServerService,
    requires=["agents", "sessions", "session_query"],
    optional=["approvals", "workflows"],
)
def server(ctx: Context, config: Config) -> ServerService:
    if not (find_spec("starlette") and find_spec("uvicorn")):
        remedy = 'Run `pip install ".[server]"` in a clone of par-host.'
        raise ParError("Serving needs the `server` extra.", category="unsupported", code="missing_extra", remedy=remedy)
    from par_plugins.server.app import Server

    return Server(ctx, config)
