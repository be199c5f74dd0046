"""Scores what agent.js prints against the task's row."""


def grade(task, result):
    return sum(result[field] == task[field] for field in ("order", "product")) / 2
