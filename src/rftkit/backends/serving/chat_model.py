"""All that turns a model's conversations into tokens and back. It holds no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rftkit.backends.pretrained import MODEL_ADVICE, loading
from rftkit.chat.formats import BadRequest
from rftkit.chat.markers import holding, texts_of
from rftkit.chat.replies import is_well_within, turn_tokens
from rftkit.chat.templates import ChatTemplate, chat_template_for
from rftkit.errors import UsageError
from rftkit.records import Json, SupervisedTurn


def load_template(name: str, chat_format: str, own: str | None = None) -> ChatTemplate:
    """A model's tokenizer and chat format. `own` is a chat template to use in place of its own."""
    with loading("the model", name, MODEL_ADVICE):
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = own or tokenizer.chat_template
    return template_of(name, tokenizer, chat_format)


def template_of(name: str, tokenizer: Any, chat_format: str) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise UsageError(f"{name} has no chat template. Use an instruction-tuned model.")
    return chat_template_for(tokenizer, chat_format)


def load_config(name: str) -> Any:
    with loading("the model", name, MODEL_ADVICE):
        return AutoConfig.from_pretrained(name)


def load_end_tokens(name: str, tokenizer: Any) -> frozenset[int]:
    """The tokens that end a model's reply."""
    try:
        generation = GenerationConfig.from_pretrained(name)
    except OSError:  # The file is optional.
        generation = GenerationConfig.from_model_config(load_config(name))
    ends = generation.eos_token_id
    found = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    return frozenset(token for token in found if token is not None)


def stop_texts(request: Json) -> list[str]:
    stop = request.get("stop") or []
    return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


@dataclass(frozen=True)
class ChatModel:
    """`window` is the most tokens that a prompt and its reply may have together."""

    template: ChatTemplate
    end_tokens: frozenset[int]
    window: int

    def prompt(self, request: Json) -> list[int]:
        variables, prefilled = map(request.get, ("chat_template_kwargs", "continue_final_message"))
        messages, tools = request["messages"], request.get("tools")
        return self.template.prompt(messages, tools, variables, bool(prefilled))

    def stops(self, texts: list[str], tokens: list[int]) -> bool:
        """Whether the last of these tokens ends the reply, by itself or by completing a text."""
        if tokens[-1] in self.end_tokens:
            return True
        # A token holds at least one byte, so this many cover the text and what leads into it.
        return any(text in self.template.text(tokens[-len(text.encode()) - 1 :]) for text in texts)

    def read(self, request: Json, prompt: Sequence[int], tokens: list[int]) -> Json:
        """The `message`, `finish_reason` and `stop_reason` of the choice that has these tokens."""
        has_ended = tokens[-1] in self.end_tokens
        text = self.template.text(tokens[:-1] if has_ended else tokens)
        found = [each for each in stop_texts(request) if each in text]
        stop = min(found, key=text.index, default=None)
        if stop:
            text = text.partition(stop)[0]
        tools = None if request.get("tool_choice") == "none" else request.get("tools")
        content, reasoning, calls = self.template.parse(prompt, text, tools)
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        reason = "length"
        if has_ended or stop:
            reason = "tool_calls" if calls else "stop"
        return {"message": message, "finish_reason": reason, "stop_reason": stop}

    def tokens_of(self, turn: SupervisedTurn) -> tuple[list[int], list[int]]:
        return turn_tokens(self.template, turn, self.end_tokens)

    def problem_of(self, turn: SupervisedTurn) -> str | None:
        """Why the model cannot be trained on this turn, if it cannot."""
        if marker := self.template.control_token_in(
            texts_of([*turn.messages, turn.reply], turn.tools)
        ):
            return holding(marker)
        try:
            if is_well_within(self.template, turn, self.end_tokens, self.window):
                return None
            length = sum(map(len, self.tokens_of(turn)))
        except BadRequest as error:
            return str(error)[0].lower() + str(error)[1:].rstrip(".")
        if length <= self.window:
            return None
        return f"it has {length:,} tokens, and the window is {self.window:,} (backend.max_context)"
