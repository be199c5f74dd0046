"""Keeps each turn as its difference from an earlier one.

A turn repeats most of an earlier turn of its rollout, as text and as token ids, though rarely as
a clean prefix. So its JSON is compressed with that turn's JSON as the dictionary, which costs a
few bytes for each repeated stretch wherever it has moved to.
"""

from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
import zstandard

from rftkit.errors import RunError
from rftkit.records import Json, Turn
from rftkit.store.database import Reader
from rftkit.store.tokens import TokenIds

_CACHE_BYTES = 6 << 20
# A smaller turn wastes too little, stored whole, to be worth reading its forerunners back.
_WORTH_READING_BACK = 16 << 10
_BYTES_PER_ENTRY = 500
_CONVERSATIONS_PER_ROLLOUT = 8

encode = msgspec.json.Encoder(enc_hook=list).encode
"""Encodes anything that holds turns as JSON. Their prompts may be `TokenIds`."""


class NewTurn(msgspec.Struct, omit_defaults=True):
    """A `Turn` on its way in. Its many prompt ids stay JSON, since parsing them is slow.

    `conversation` is for a later call to continue. `request` will not do, since its messages
    have been fitted to the chat template.
    """

    request: Json
    response: Json
    prompt_token_ids: msgspec.Raw
    token_ids: list[int]
    logprobs: list[float]
    policy_step: int
    started_at: float
    ended_at: float
    conversation: list[Json] | None = None


class _StoredTurn(NewTurn):
    request: dict[str, msgspec.Raw]
    conversation: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


class StoredConversation(msgspec.Struct):
    """The parts of a turn that a later call continues from."""

    response: Json
    conversation: list[Json] | None = None


_decode_stored = msgspec.json.Decoder(_StoredTurn).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Base(NamedTuple):
    """A stored turn that a later one is compressed against."""

    number: int
    json: bytes


def compress(json: bytes, base: Base | None) -> bytes:
    earlier = base.json if base else b""
    parameters = _parameters((len(json) + len(earlier)).bit_length())
    compressor = zstandard.ZstdCompressor(
        compression_params=parameters, dict_data=_dictionary(earlier)
    )
    return compressor.compress(json)


def read_turns(reader: Reader, rollout_id: str, with_prompts: bool = True) -> list[Turn]:
    """The turns that the agent received, in the order of its calls.

    What they repeat of one another is in memory once. Prompts' ids take most of the time to read.
    """
    parsed, blocks = cache(msgspec.json.decode), dict[bytes, bytes]()

    def value_of(name: str, json: msgspec.Raw) -> Any:
        if name == "messages":
            return [parsed(bytes(message)) for message in _decode_items(json)]
        return parsed(bytes(json))

    turns = {}
    for number, json in turn_texts(reader, rollout_id):
        fields = msgspec.structs.asdict(stored := _decode_stored(json))
        del fields["conversation"]
        prompt = msgspec.json.decode(stored.prompt_token_ids) if with_prompts else ()
        fields["prompt_token_ids"] = TokenIds.of(prompt, blocks)
        fields["request"] = {name: value_of(name, each) for name, each in stored.request.items()}
        turns[number] = Turn(**fields)
    return [turns[number] for number in sorted(turns)]


def turn_texts(reader: Reader, rollout_id: str) -> Iterator[tuple[int, bytes]]:
    """The number and JSON of each turn that the agent received, in the order of recording."""
    rows = reader.rows(
        "SELECT number, received, base, body FROM turns WHERE rollout_id = ? ORDER BY seq",
        rollout_id,
    )
    last_use = {base: number for number, _, base, _ in rows}
    bases: dict[int, bytes] = {}
    for number, received, base, body in rows:
        json = _decompress(body, b"" if base is None else bases[base])
        if last_use[base] == number:
            bases.pop(base, None)
        if number in last_use:
            bases[number] = json
        if received:
            yield number, json


class DeltaBases:
    """The latest turn of each conversation in recent rollouts, within a fixed amount of memory.

    A rollout with sub-agents holds several conversations, told apart by their first message.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._rollouts: OrderedDict[str, dict[int, Base]] = OrderedDict()
        self._size = 0

    def closest(self, rollout_id: str, conversation: int, size: int) -> Base | None:
        """The turn to build a new one of `size` bytes on."""
        if known := self._rollouts.get(rollout_id):
            return known.get(conversation) or next(reversed(known.values()))
        return self._stored(rollout_id) if size > _WORTH_READING_BACK else None

    def remember(self, rollout_id: str, conversation: int, base: Base) -> None:
        known = self.forget(rollout_id)
        known.pop(conversation, None)
        known[conversation] = base
        if len(known) > _CONVERSATIONS_PER_ROLLOUT:
            del known[next(iter(known))]
        self._rollouts[rollout_id] = known
        self._size += _size(known)
        while self._size > _CACHE_BYTES and len(self._rollouts) > 1:
            self.forget(next(iter(self._rollouts)))

    def forget(self, rollout_id: str) -> dict[int, Base]:
        known = self._rollouts.pop(rollout_id, {})
        self._size -= _size(known)
        return known

    def turn_text(self, rollout_id: str, number: int) -> bytes:
        """The JSON of a stored turn. A conversation's latest is usually in memory."""
        known = self._rollouts.get(rollout_id, {}).values()
        base = next((each for each in known if each.number == number), None)
        base = base or self._stored(rollout_id, number)
        assert base is not None
        return base.json

    def _stored(self, rollout_id: str, wanted: int | None = None) -> Base | None:
        """The turn with the `wanted` number, by default the one stored last."""
        rows = self._reader.rows(
            "SELECT number, base, body FROM turns WHERE rollout_id = ? ORDER BY seq", rollout_id
        )
        if not rows:
            return None
        stored = {number: (base, body) for number, base, body in rows}
        wanted = wanted or rows[-1][0]
        chain, number = [], wanted
        while number is not None:
            number, body = stored[number]
            chain.append(body)
        json = b""
        for body in reversed(chain):
            json = _decompress(body, json)
        return Base(wanted, json)


def _size(known: dict[int, Base]) -> int:
    return sum(len(base.json) + _BYTES_PER_ENTRY for base in known.values())


def _decompress(body: bytes, earlier: bytes) -> bytes:
    try:
        return zstandard.ZstdDecompressor(dict_data=_dictionary(earlier)).decompress(body)
    except zstandard.ZstdError as error:
        raise RunError(f"A stored turn is damaged ({error}). Restore a copy of the run.") from None


def _dictionary(earlier: bytes) -> zstandard.ZstdCompressionDict | None:
    if not earlier:
        return None
    return zstandard.ZstdCompressionDict(earlier, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


@cache
def _parameters(size_log: int) -> zstandard.ZstdCompressionParameters:
    # The window and the hash table must span the earlier turn, or its start would not be found.
    # For short turns the least table that does so is twice as fast, and about as good.
    return zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST,
        window_log=max(size_log, 10),
        hash_log=max(size_log - (4 if size_log <= 16 else 2), 10),
        min_match=7,
        write_checksum=True,
    )
