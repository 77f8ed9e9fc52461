import pytest

from support.model_calls import calling_openai
from support.model_server import ModelServer


@pytest.fixture
async def server():
    async with ModelServer() as server:
        yield server


@pytest.fixture
async def ask(server):
    async with calling_openai(server) as ask:
        yield ask
