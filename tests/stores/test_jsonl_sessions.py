import pytest

from par_host import testing


@pytest.mark.real
class TestSessionsOnJsonl(testing.SessionsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "log"}

    @pytest.fixture
    def storage(self):
        return {"use": "jsonl"}
