import pytest

from par_host import testing


class TestLog(testing.SessionsContract):
    @pytest.fixture
    def mount(self):
        return {"use": "log"}

    @pytest.fixture(params=["memory", pytest.param("sqlite", marks=pytest.mark.real)])
    def storage(self, request):
        return {"use": request.param}
