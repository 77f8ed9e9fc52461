"""The JSON API."""

from starlette.routing import Route

from par_host import Context
from par_plugins.server.api import approvals, runs, sessions, workflows
from par_plugins.server.api.document import document_route
from par_plugins.server.api.table import as_routes
from par_plugins.server.background import Background
from par_plugins.server.config import Config


def routes(ctx: Context, config: Config, background: Background) -> list[Route]:
    operations = [*runs.table, *sessions.table]
    operations += approvals.table if ctx.approvals else []
    operations += workflows.table if ctx.workflows else []
    return [*as_routes(operations, ctx, config, background), document_route(operations)]
