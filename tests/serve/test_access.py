import pytest
from fastapi import Request

from hotplate.serve.access import check_access
from hotplate.serve.errors import ApiError

KEY, OPEN = {"api_key": "sesame"}, {"no_auth": True}
PUBLIC = "192.0.2.1"


@pytest.mark.parametrize(
    ("settings", "address", "headers", "status"),
    [
        ({}, "127.0.0.1", {"host": "LocalHost:80", "origin": "http://localhost:80"}, 200),
        ({}, "::1", {"host": "[::1]:80"}, 200),
        ({}, "::ffff:127.0.0.1", {"host": "127.0.0.1"}, 200),
        ({}, "127.0.0.1", {"host": "localhost:80", "origin": "http://localhost:81"}, 403),
        ({}, "127.0.0.1", {"host": "other.test"}, 403),
        ({}, "127.0.0.1", {"host": "["}, 403),
        ({}, "127.0.0.1", {}, 403),
        ({}, PUBLIC, {"host": "localhost"}, 403),
        ({"allowed_hosts": ["Box"]}, "::1", {"host": "box", "origin": "https://box"}, 200),
        (OPEN, PUBLIC, {"host": "box"}, 200),
        (OPEN, PUBLIC, {"host": PUBLIC, "origin": f"http://{PUBLIC}"}, 200),
        (OPEN, PUBLIC, {"host": PUBLIC, "origin": "http://other.test"}, 403),
        (OPEN, PUBLIC, {"host": "other.test", "origin": "http://other.test"}, 403),
        (KEY, PUBLIC, {"host": "box", "authorization": "bearer sesame"}, 200),
        (KEY, "127.0.0.1", {"host": "localhost"}, 401),
        (KEY, PUBLIC, {"authorization": "Bearer sésame"}, 401),
        (KEY | OPEN, PUBLIC, {"authorization": "Basic sesame"}, 401),
    ],
)
def test_who_is_let_in(config_of, settings, address, headers, status):
    headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    request = Request({"type": "http", "server": (address, 80), "headers": headers})
    answer = 200
    try:
        check_access(request, config_of(**settings))
    except ApiError as error:
        answer = error.status
    assert answer == status
