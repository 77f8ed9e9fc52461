import pytest

from par_host import testing


class TestQueries(testing.SessionQueryContract):
    @pytest.fixture(params=["scan", "sqlite"])
    def mount(self, request):
        return {"use": request.param}

    @pytest.fixture(params=["memory", "sqlite", pytest.param("jsonl", marks=pytest.mark.real)])
    def storage(self, request):
        return {"use": request.param}
