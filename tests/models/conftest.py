import pytest

from models.folders import copy_of


@pytest.fixture
def folder(tmp_path):
    return copy_of("untied", tmp_path)
