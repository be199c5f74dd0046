"""Has a model write tasks, from a description or with an MCP server's tools."""
