import pytest

from tests.released import surface


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return surface.model_folder(tmp_path_factory.mktemp("model"))
