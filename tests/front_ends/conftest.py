import pytest
from frameworks import FRONT_ENDS, front_end


@pytest.fixture(params=FRONT_ENDS)
def front(request):
    return front_end(request.param)
