"""Tells from a tool's result that its call failed. Chat messages have no flag for that."""

import re

# The APIs that do have a flag are translated so that the text begins with "Error".
_WORDED = re.compile(
    r"""[^\w{]{0,3}(
        (?-i:Error)(?!s\W+(0|none)\b) | error\b | exception\s*: | failed(\s*:|\sto\b)
        | (?-i:[\w.]{1,80}(Error|Exception))[:(] | an\serror\soccurred | mcp\serror | traceback\s\(
        | (tool(\sexecution|\scall)?|input\svalidation|validation)[\s_](failed|error)
        | \d+\svalidation\serror | (unknown|no\ssuch)\s(tool|function)
        | invalid\s(tool|argument|parameter|input|json) | tool_use_error
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# In an object, as JSON or as Python prints it, before any object or list inside it.
_FIELD = re.compile(
    r"""\{([^{\[]{0,500}?,)?\s*["'](
        error(_?message)?["']\s*:\s*(true|["'][^"']|\{\s*["'])
        | errors["']\s*:\s*\[\s*[^\]\s]
        | is_?error["']\s*:\s*true
        | (success|ok)["']\s*:\s*false
        | status["']\s*:\s*["']error["']
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def reads_as_failure(result: str) -> bool:
    """Whether a result is worded as agent frameworks, Python and web APIs word an error."""
    text = result.lstrip()
    return bool(_WORDED.match(text) or _FIELD.match(text))
