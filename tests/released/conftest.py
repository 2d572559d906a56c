from distributed.conftest import pool  # noqa: F401
