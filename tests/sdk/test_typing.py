import subprocess
import sys

import pytest

AGENT = """
from rftkit import carry_rollout, rft_handler

@rft_handler
async def plain(payload: dict[str, int], limit: int = 1) -> float: return 1
@rft_handler(background=True)
def later(payload: str) -> bytes: return b""

reveal_type(plain)
reveal_type(later)
reveal_type(carry_rollout(later))
"""


@pytest.mark.full
def test_type_checkers_see_the_handlers_signature(tmp_path):
    command = [sys.executable, "-m", "mypy", "--strict", "-c", AGENT]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    revealed = checked.stdout.replace("builtins.", "")
    assert checked.returncode == 0, revealed
    assert (
        "def (payload: dict[str, int], limit: int =) -> typing.Coroutine[Any, Any, float]"
        in revealed
    )
    assert revealed.count("def (payload: str) -> bytes") == 2
