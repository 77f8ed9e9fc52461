import pytest

from par_host import testing

pytestmark = pytest.mark.real


@pytest.mark.real
class TestSessionsOnJsonl(testing.SessionsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "log"}

    @pytest.fixture
    def storage(self):
        return {"use": "jsonl"}
