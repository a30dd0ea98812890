import pytest

from mwi.dialogue import routing


@pytest.fixture(params=routing.ROUTERS)
def router(request):
    if routing.router(request.param).note:
        pytest.skip(routing.router(request.param).note)
    return request.param
