"""Web apps whose every request is a captured call, for real servers to import."""

import asyncio

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from rftkit import capture_id, rft_handler
from tests.support.capturing import chat, note


def answer(request):
    """Starlette runs it in a thread, which can take no signal."""
    return PlainTextResponse(chat({"prompt": "Hi"}))


@rft_handler
async def stream_then_save(payload):
    note("Hi")
    yield capture_id() + "\n"
    await asyncio.sleep(60)  # saving the conversation


async def stream(request):
    return StreamingResponse(stream_then_save({}))


asgi = Starlette(routes=[Route("/", answer), Route("/stream", stream)])


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [chat({"prompt": "Hi"}).encode()]
