import pytest

from tests.tiny_models import save_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))
