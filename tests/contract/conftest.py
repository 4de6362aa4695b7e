import pytest

import hal


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    return hal.get_backend(request.param)
