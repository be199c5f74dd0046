"""A small shop as an MCP server: three tools that read, and one that writes."""

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

CUSTOMERS = {"Ada": "Lyon", "Bo": "Malmö", "Chidi": "Lagos", "Dana": "Haifa", "Emre": "Izmir"}
ITEMS = ("lamp", "kettle", "chair", "jacket", "monitor", "pillow", "radio")
STATUSES = ("packed", "shipped", "delivered")
ORDERS = {
    100 + n: {"customer": name, "item": ITEMS[n % 7], "status": STATUSES[n % 3], "euros": 9 + 7 * n}
    for n, name in enumerate(list(CUSTOMERS) * 4)
}

server = MCPServer("shop", instructions="Looks up a shop's customers and their orders.")
read_only = server.tool(annotations=ToolAnnotations(read_only_hint=True))


@read_only
def list_customers() -> dict[str, str]:
    """Each customer's name and city."""
    return CUSTOMERS


@read_only
def find_orders(customer: str) -> list[int]:
    """The numbers of a customer's orders, the oldest first."""
    return [number for number, order in ORDERS.items() if order["customer"] == customer]


@read_only
def get_order(number: int) -> dict[str, str | int]:
    """An order's customer, item, status and price."""
    if number not in ORDERS:
        raise ToolError(f"There is no order {number}.")
    return ORDERS[number]


@server.tool()
def cancel_order(number: int) -> str:
    """Cancels an order for good."""
    get_order(number)["status"] = "cancelled"
    return "Cancelled."


if __name__ == "__main__":
    server.run()
