import pytest
from screens import front_end


@pytest.fixture(scope="module")
def page(server, chromium):
    """The front end of a module's own `server`."""
    with front_end(chromium, server) as page:
        yield page
