import pytest

from support.backends import NAMES, backend_named


@pytest.fixture(params=NAMES)
def backend(request):
    return backend_named(request.param)
