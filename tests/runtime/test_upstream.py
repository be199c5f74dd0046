import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from rftkit.runtime.errors import UpstreamFailure
from rftkit.runtime.model.upstream import Upstream

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CLOSE = None


@asynccontextmanager
async def answering(*script):
    """A server that answers each request with the next of `script`, a list of things to write."""
    answers, accepted = iter(script), []

    async def serve(reader, writer):
        accepted.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                for piece in next(answers):
                    writer.close() if piece is CLOSE else writer.write(piece)
                    await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        upstream = Upstream(url, None)
        try:
            yield lambda: upstream._send("POST", url), accepted
        finally:
            await upstream.close()


@pytest.mark.parametrize(
    ("answer", "connections"),
    [
        ([bytes([byte]) for byte in OK], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", OK], 1),
        (
            [
                b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n",
                b"1\r\nk\r\n0\r\n\r\n",
            ],
            1,
        ),
        ([b"HTTP/1.0 200 OK\r\n\r\no", b"k", CLOSE], 2),
        ([OK.replace(b"OK", b"OK\r\nConnection: close")], 2),
        ([OK + OK.replace(b"ok", b"no")], 2),
    ],
    ids=["in pieces", "after a 100", "chunked", "until close", "asks to close", "twice"],
)
async def test_replies_are_read_however_they_are_framed(answer, connections):
    async with answering(answer, [OK]) as (get, accepted):
        assert [await get(), await get()] == [(200, b"ok")] * 2
        assert len(accepted) == connections


async def test_a_reused_connection_that_drops_is_tried_once_more():
    async with answering([OK], [CLOSE], [OK], [CLOSE], [CLOSE]) as (get, _):
        assert [await get(), await get()] == [(200, b"ok")] * 2
        with pytest.raises(UpstreamFailure, match="did not answer"):
            await get()


@pytest.mark.parametrize("answer", [[OK[:-1], CLOSE], [b"SSH-2.0\r\n"]])
async def test_a_broken_reply_is_an_error(answer):
    async with answering(answer) as (get, _):
        with pytest.raises(UpstreamFailure, match="did not answer"):
            await get()


async def test_the_reply_to_a_cancelled_request_never_reaches_the_next():
    async with answering([], [OK]) as (get, accepted):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(get(), 0.5)
        assert (await get(), len(accepted)) == ((200, b"ok"), 2)
