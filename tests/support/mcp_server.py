"""A real MCP server that notes each call in a file.

    python mcp_server.py CALLS_FILE         # over stdio
    python mcp_server.py CALLS_FILE TOKEN   # over HTTP, after printing its URL

Over HTTP it answers 503 for as long as a file CALLS_FILE.busy exists.
"""

import os
import socket
import sys
from pathlib import Path

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ResourceLink, TextContent, ToolAnnotations

ERRORS = {"internal": -32603, "invalid": -32602}

server = MCPServer("parcels", instructions="Tracks parcels.")
read_only = server.tool(annotations=ToolAnnotations(read_only_hint=True))
calls, *token = sys.argv[1:]


def note(name):
    with Path(calls).open("a") as file:
        print(name, file=file)


@read_only
def find_parcel(order: int) -> str:
    """The parcel of an order."""
    note("find_parcel")
    return f"P{order}"


@read_only
def track(parcel: str) -> str:
    """Where a parcel is."""
    note("track")
    if parcel == "crash":
        os._exit(1)
    if parcel in ERRORS:
        raise MCPError(ERRORS[parcel], "The depot's database is locked.")
    if not parcel.startswith("P"):
        raise ToolError("No such parcel.")
    return f"At depot D{parcel[1:]}."


@server.tool(annotations=ToolAnnotations(read_only_hint=False))
def destroy(parcel: str) -> str:
    note("destroy")
    return "Gone."


@server.tool()
def waybill() -> CallToolResult:
    link = ResourceLink(name="label", uri="file:///labels/P1.pdf")
    return CallToolResult(content=[TextContent(text="Found."), link], structured_content={"kg": 2})


@server.tool()
def unmarked() -> str:
    note("unmarked")
    return str(os.getpid())


def serve_http():
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        status = 503 if Path(f"{calls}.busy").exists() else None
        if (b"authorization", f"Bearer {token[0]}".encode()) not in scope.get("headers", ()):
            status = 401
        is_refused = status and scope["type"] == "http"
        await (Response(status_code=status) if is_refused else app)(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([listener])


serve_http() if token else server.run()
