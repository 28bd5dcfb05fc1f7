import pytest

# Registers the opaque kinds now, or a test that forgets the kinds that it added could drop them.
import jaxgraph.frontend.jax_import.opaque  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def folders_of_the_tests(tmp_path_factory):
    """Commands keep compiled code and uploads by default, and must not touch the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXGRAPH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
