"""Gives each request to the Rust client, whatever host its URL names."""

import json
import os
import select
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import anyio
import httpx2

from ._errors import translated
from ._native import Exchange, Session, Task

TIMED_OUT = "the appliance did not answer in time"


def wait(task: Task, seconds: float | None = None) -> bytes:
    poll = select.poll()
    poll.register(task, select.POLLIN)
    if not poll.poll(None if seconds is None else 1000 * seconds):
        raise httpx2.ReadTimeout(TIMED_OUT)
    with translated():
        return task.result()


async def wait_async(task: Task, seconds: float | None = None) -> bytes:
    with anyio.move_on_after(seconds), translated():
        await anyio.wait_readable(task.fileno())
        return task.result()
    raise httpx2.ReadTimeout(TIMED_OUT)


class Reply(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, request: httpx2.Request) -> None:
        self.exchange = Exchange()
        self.timeout: float | None = request.extensions.get("timeout", {}).get("read")

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Ctrl-C, a timeout and a cancelled task all stop the work in the cell."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[bytes]:
        with self.closed_on_error():
            while piece := wait(self.exchange.read(), self.timeout):
                yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self.closed_on_error():
            while piece := await wait_async(self.exchange.read(), self.timeout):
                yield piece

    def close(self) -> None:
        self.exchange.cancel()

    async def aclose(self) -> None:
        self.close()

    def response(self, head: bytes) -> httpx2.Response:
        fields = json.loads(head)
        return httpx2.Response(fields["status"], headers=fields["headers"], stream=self)


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, **settings: object) -> None:
        self._settings = json.dumps(settings, default=os.fspath)
        self._sessions: dict[int, Session] = {}
        self.session()

    def session(self) -> Session:
        """A forked child must neither use nor close its parent's connections."""
        if os.getpid() not in self._sessions:
            with translated():
                self._sessions[os.getpid()] = Session(self._settings)
        return self._sessions[os.getpid()]

    def _send(self, request: httpx2.Request, reply: Reply, body: bytes) -> Task:
        head = {"method": request.method, "headers": dict(request.headers)}
        head["path"] = request.url.raw_path.decode().partition("?")[0]
        return reply.exchange.send(self.session(), json.dumps(head), body)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        reply = Reply(request)
        with reply.closed_on_error():
            return reply.response(wait(self._send(request, reply, request.read()), reply.timeout))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        reply = Reply(request)
        with reply.closed_on_error():
            task = self._send(request, reply, await request.aread())
            return reply.response(await wait_async(task, reply.timeout))
