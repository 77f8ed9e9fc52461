"""Documents: the user's own files, cut into passages that an agent can search and cite."""

from par_host import Context, DocumentService, plugin
from par_plugins.documents.chunkers import keep_whole
from par_plugins.documents.citations import TOOL
from par_plugins.documents.config import Config
from par_plugins.documents.hooks import RetrievalHooks
from par_plugins.documents.service import Documents


@plugin(
    requires=["memory", "sessions", "tools"],
    provides="documents",
    protocol=DocumentService,
    per_run=["collection", "inject", "limit", "mode"],
)
def documents(ctx: Context, config: Config) -> DocumentService:
    """Ingest files, and offer their passages as a tool or before each turn."""
    service = Documents(ctx, config)
    hooks = RetrievalHooks(ctx, config, service)
    ctx.hooks.define(keep_whole)
    ctx.tools.register(hooks.search_documents, name=TOOL, idempotent=True)
    ctx.hooks.add(hooks.prepare_turn, priority=1000)  # This runs after `pii_mask`, so that the query is masked.
    return service
