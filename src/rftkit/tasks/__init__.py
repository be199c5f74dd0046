"""Tasks: read from the user's files, or generated from a description or an MCP server."""

from rftkit.tasks.generation.generate import generate_tasks
from rftkit.tasks.settings import TaskSettings
from rftkit.tasks.sources import read_rows
from rftkit.tasks.taskset import TaskSet, load_tasks

BUILT_IN_AGENT = "rftkit.tasks.agents.built_in:respond"
"""The `agent.target` of a run that has none of its own."""

__all__ = [
    "BUILT_IN_AGENT",
    "TaskSet",
    "TaskSettings",
    "generate_tasks",
    "load_tasks",
    "read_rows",
]
