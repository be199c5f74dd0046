"""Tasks: read from the files that people have, or written from a description."""

from rftkit.tasks.rows import Rows
from rftkit.tasks.settings import TaskSettings
from rftkit.tasks.sources import read_rows
from rftkit.tasks.taskset import TaskSet, load_tasks
from rftkit.tasks.text import decode_text

__all__ = ["Rows", "TaskSet", "TaskSettings", "decode_text", "load_tasks", "read_rows"]
