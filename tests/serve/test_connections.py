"""The routes under uvicorn in this process, over a backend that a test can make misbehave."""

import socket
import threading

import pytest
import uvicorn
from served import Endpoint, eventually

from hotplate.serve.app import create_app
from hotplate.serve.server import _Server

GENERATIONS = "/v1/images/generations"


class Backend:
    def require_ready(self):
        pass

    async def generate(self, request):
        if request.prompt == "fail":
            raise KeyError
        return {"data": "x" * (32 << 20)}  # more than a connection's buffers hold

    async def metrics(self):
        return []


@pytest.fixture
def running(config_of, monkeypatch):
    monkeypatch.setattr("hotplate.serve.bodies.STALL_SECONDS", 0.5)
    app = create_app(config_of(), Backend())
    server = _Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = Endpoint(listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()

        def stop():
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()

        endpoint.stop = stop
        eventually(lambda: server.started)
        yield endpoint
        stop()


def posting(port, body, length):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST {GENERATIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_a_body_that_stops_coming_gives_up_its_place(running):
    with posting(running.port, "{", 100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
        assert running.metric("open_requests") == 0


def test_a_client_that_stops_reading_does_not_keep_the_server_alive(running):
    body = '{"prompt": "a fox"}'
    with posting(running.port, body, len(body)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        running.stop()


def test_an_unforeseen_error_warns_that_the_connection_ends(running):
    response = running.http("POST", GENERATIONS, json={"prompt": "fail"})
    assert (response.status, response.headers.get("Connection")) == (500, "close")
