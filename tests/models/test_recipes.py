"""The manual's recipes, with only their origin moved to loopback."""

import re
import tomllib
from pathlib import Path

import pytest

from support.model_calls import calling
from support.model_server import completion

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
RECIPES = tomllib.loads(re.search(r"## Other servers.*?```toml\n(.*?)```", PAGE, re.DOTALL)[1])["providers"]
BEARER = {"authorization": "Bearer the-key"}
EXPECTED = {
    "ollama": ("/v1/chat/completions", {}, "max_tokens"),
    "vllm": ("/v1/chat/completions", BEARER, "max_completion_tokens"),
    "openrouter": ("/api/v1/chat/completions", BEARER, "max_tokens"),
    "azure": (
        "/openai/deployments/my-deployment/chat/completions?api-version=2024-10-21",
        {"api-key": "the-key"},
        "max_completion_tokens",
    ),
    "gemini": ("/v1beta/openai/chat/completions", BEARER, "max_completion_tokens"),
}


@pytest.mark.parametrize("name", sorted({*RECIPES, *EXPECTED}))
async def test_a_recipe_builds_its_url_and_headers(server, monkeypatch, name):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-others")
    for variable in re.findall(r"\$\{(\w+)", str(RECIPES[name])):
        monkeypatch.setenv(variable, "the-key")
    url, moved = re.subn(r"^https?://[^/]+", f"http://127.0.0.1:{server.port}", RECIPES[name]["base_url"])
    assert moved
    server.script(completion("ok"))
    async with calling({name: {**RECIPES[name], "base_url": url}}) as ask:
        await ask(model=f"{name}/org/model:8b", settings={"max_tokens": 9})
    (request,), (target, credentials, cap) = server.requests, EXPECTED[name]
    assert request.target == target
    assert {key: value for key, value in request.headers.items() if key in ("authorization", "api-key")} == credentials
    assert request.json == {"model": "org/model:8b", cap: 9, "messages": [{"role": "user", "content": "hi"}]}
