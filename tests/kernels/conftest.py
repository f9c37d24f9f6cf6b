from tests.formats.conftest import _one_thread  # noqa: F401
