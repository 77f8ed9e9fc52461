"""A provider plugin from a few lines of data, for a service that speaks one of OpenAI's protocols."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

from pydantic import Field, create_model

from par_host import Context, ModelProvider, ParError, Plugin, plugin
from par_host.arguments import explained
from par_host.toolkit.models.clients import OpenAIClient, OpenAIConfig
from par_host.toolkit.models.vendor import Vendor


@explained
def compatible_provider(vendor: Vendor, *, by_host: Sequence[Vendor] = ()) -> Plugin:
    """The plugin for an entry point in `par_host.providers`.

    Args:
        by_host: Vendors that take the place of `vendor` when `base_url` is on one of their hosts.
    """
    for key in (key for each in (vendor, *by_host) for key in each.defaults):
        if key not in OpenAIConfig.model_fields:
            cause = f"A vendor's `defaults` has {key!r}, which is no key of a provider."
            raise ParError(cause, remedy=f"Use these: {', '.join(OpenAIConfig.model_fields)}.")

    async def provider(ctx: Context, config: OpenAIConfig) -> AsyncIterator[ModelProvider]:
        chosen = next((other for other in by_host if other.owns(config.base_url or vendor.url)), vendor)
        unset = {key: value for key, value in chosen.defaults.items() if key not in config.model_fields_set}
        async with OpenAIClient(ctx, config.model_copy(update=unset), chosen) as client:
            yield client

    provider.__annotations__["config"] = _config_of(vendor)
    return plugin(per_run=False)(provider)


def _config_of(vendor: Vendor) -> type[OpenAIConfig]:
    """The vendor's defaults are part of the config's class, so that `par check --explain` and the schema show them."""
    fields: dict[str, Any] = {}
    for key, default in vendor.defaults.items():
        field = OpenAIConfig.model_fields[key]
        changed = Field(default, description=field.description, validate_default=field.validate_default)
        fields[key] = Annotated[field.annotation, *field.metadata, changed]
    config = create_model("Config", __base__=OpenAIConfig, **fields)
    config.default_url = "" if vendor.url_variable else vendor.url
    return config
