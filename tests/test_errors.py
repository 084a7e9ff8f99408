import pickle

import pytest

import hotplate
from hotplate import errors

CLASSES = [
    each
    for each in vars(errors).values()
    if isinstance(each, type) and issubclass(each, Exception) and not issubclass(each, Warning)
]


@pytest.mark.parametrize("kind", CLASSES)
def test_every_error_is_a_hotplate_error_that_crosses_processes(kind):
    error = kind("cause; remedy")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, hotplate.HotplateError)
    assert (type(copy), str(copy)) == (kind, str(error))
