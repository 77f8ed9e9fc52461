import pytest

from par_host import testing

MOUNT = {"use": "embedded", "poll_interval": 0.02}


@pytest.mark.real
class TestEmbedded(testing.WorkflowsContract):
    @pytest.fixture
    def mount(self):
        return MOUNT
