import pytest

from ..cli.conftest import treadle  # noqa: F401 (a fixture)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, db):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else str(db)
