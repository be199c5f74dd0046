"""A shop's order desk as an MCP server. Each case has its own record of what was changed."""

import zlib
from collections import defaultdict

from mcp.server import MCPServer
from mcp.server.mcpserver import Context

STATUSES = ("packed", "shipped", "delivered")

server = MCPServer("orders", log_level="CRITICAL")
tool = server.tool(structured_output=False)
changes_by_case = defaultdict(list)


def status_of(order: int) -> str:
    """Stands in for a database."""
    return STATUSES[zlib.crc32(str(order).encode()) % len(STATUSES)]


def change(context: Context, text: str) -> str:
    # The agent's code names the case beside the call, so the model cannot reach another's.
    changes_by_case[context.request_context.meta["case"]].append(text)
    return "Done."


@tool
def get_status(order: int) -> str:
    """Look up an order."""
    return status_of(order)


@tool
def cancel(order: int, context: Context) -> str:
    """Cancel an order."""
    return change(context, f"cancel {order}")


@tool
def refund(order: int, context: Context) -> str:
    """Refund an order."""
    return change(context, f"refund {order}")


@tool
def redirect(order: int, city: str, context: Context) -> str:
    """Send an order to another city."""
    return change(context, f"redirect {order} {city}")


@tool
def escalate(order: int, context: Context) -> str:
    """Hand an order to a person."""
    return change(context, f"escalate {order}")


@server.resource("changes://{case}")
def changes(case: str) -> str:
    """What a case has changed, one change on each line."""
    return "\n".join(changes_by_case[case])


if __name__ == "__main__":
    server.run()
