"""The routes under uvicorn in this process, over a backend that a test can make misbehave."""

import asyncio
import socket
import threading

import openai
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
        if request.prompt == "wait":
            await asyncio.Event().wait()
        if request.prompt == "brief":
            return {"data": []}
        return {"data": "x" * (32 << 20)}  # more than a connection's buffers hold

    async def metrics(self):
        return []


@pytest.fixture
def running(config_of, monkeypatch):
    monkeypatch.setattr("hotplate.serve.bodies.STALL_SECONDS", 0.5)
    app = create_app(config_of(limits={"uploads": "100kB"}), Backend())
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


def test_openais_client_does_not_repeat_a_failure(running):
    with pytest.raises(openai.InternalServerError):
        running.client.with_options(max_retries=2).images.generate(prompt="fail")
    assert running.metric("request_seconds_count", status="500") == 1


def test_bodies_share_a_limit_and_give_their_part_back(running):
    def edit(length):
        return running.client.images.edit(prompt="brief", image=bytes(length)).data

    body = '{"prompt": "wait"}'.ljust(60_000)
    with posting(running.port, body, len(body)):
        eventually(lambda: running.metric("open_requests") == 1)
        with pytest.raises(openai.RateLimitError, match=r"limits\.uploads") as caught:
            edit(60_000)
        assert caught.value.code == "uploads_full"
        of_unknown_length = (bytes(10_000) for _ in range(6))
        assert running.http("POST", GENERATIONS, body=of_unknown_length).status == 429
        assert edit(30_000) == edit(30_000) == []
    eventually(lambda: running.metric("open_requests") == 0)
    assert edit(200_000) == []  # alone, where waiting would not help


def test_probes_may_use_head(running):
    assert [running.http("HEAD", path).status for path in ("/health", "/ready")] == [200, 200]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_openais_client_offers_and_this_server_lacks(running):
    images = running.client.images
    with pytest.raises(openai.NotFoundError, match="this server has /v1/images/generations"):
        images.create_variation(image=b"x")
    with pytest.raises(openai.BadRequestError, match="URLs and file ids are not fetched"):
        images.edit(prompt="brief", images=[{"file_id": "x"}])
    for more in ({"stream": True}, {"store": True}, {"svg": {"model": "x"}}, {"markup": b"x"}):
        with pytest.raises(openai.BadRequestError, match=f"; drop {next(iter(more))}"):
            images.edit(prompt="brief", image=b"x", **more)
    harmless = {"store": False, "stream": False, "complexity": "low", "response_format": "URL "}
    assert images.edit(prompt="brief", image=b"x", **harmless).data == []
