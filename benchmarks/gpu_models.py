"""Random weights in the shapes of Qwen2.5-1.5B, Qwen3-4B and Qwen3-8B, and words for them."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from rftkit.backends import BackendSettings
from rftkit.backends.embedded.loading import as_tree
from rftkit.backends.embedded.model.memory_plan import Planner

RANK, ALPHA = 8, 16
# Hidden size, MLP size, layers, heads, key heads, head size, vocabulary, and whether the head is
# tied. All are built as Qwen3: for Qwen2, transformers would replace our tokenizer with its own.
SHAPES = {
    "1.5B": (1536, 8960, 28, 12, 2, 128, 151_936, True),
    "4B": (2560, 9728, 36, 32, 8, 128, 151_936, True),
    "8B": (4096, 12288, 36, 32, 8, 128, 151_936, False),
    "tiny": (64, 128, 2, 4, 2, 16, 2048, True),
    # For a dry run at the default learning rates, at which the tiny one hardly moves.
    "small": (576, 768, 4, 4, 2, 64, 2048, True),
}
_SPECIAL = ["<end>", "<pad>", "user", "assistant"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def sizes(card):
    return ["tiny"] if card.dry_run else ["1.5B", "4B", "8B"]


def config_of(size, **changes):
    hidden, inner, layers, heads, key_heads, head, vocabulary, tied = SHAPES[size]
    settings = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 40_960,
        "eos_token_id": 0,
        "pad_token_id": 1,
    }
    return AutoConfig.for_model("qwen3", **settings | changes)


def plan_for(size, device, context):
    """Raises `UsageError` if it does not fit."""
    settings = BackendSettings(max_context=context)
    return Planner.of(size, device, settings, RANK, config_of(size)).plan()


def random_model(size, device):
    torch.manual_seed(0)
    with device.handle:
        return AutoModelForCausalLM.from_config(config_of(size), dtype=device.dtype).eval()


def tree_of(model, lora):
    """Random weights magnify rounding more than trained ones, and parity has a stage of its own."""
    return as_tree(model, lora, tolerance=0.5)


def prompts(count, length, size):
    """Token ids. All begin with the same half, as if it were a system prompt."""
    rng, tokens = random.Random(0), range(len(_SPECIAL), config_of(size).vocab_size)
    common = rng.choices(tokens, k=length // 2)
    return [common + rng.choices(tokens, k=length - len(common)) for _ in range(count)]


def word(token):
    return _SPECIAL[token] if token < len(_SPECIAL) else f"{'ab'[token % 2]}{token}"


def saved(size, device, scratch):
    """A model folder, whose every other word begins with "a"."""
    folder = scratch / size
    if not folder.exists():
        model = random_model(size, device)
        # In a real model like words have like embeddings, and without that there is no direction
        # that an adapter could learn to favour half of a vocabulary by.
        head = model.get_output_embeddings().weight.data
        direction = torch.randn_like(head[0]) * 0.2 / head.shape[1] ** 0.5
        head[0::2] += direction
        head[1::2] -= direction
        core = Tokenizer(models.WordLevel({word(t): t for t in range(len(head))}, "<pad>"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=_TEMPLATE
        )
        for part in (model, tokenizer):
            part.save_pretrained(scratch / "unfinished")
        (scratch / "unfinished").rename(folder)
        loaded, tokens = AutoTokenizer.from_pretrained(folder), [4, 5, len(head) - 1]
        assert loaded.encode(text := " ".join(map(word, tokens))) == tokens
        assert loaded.decode(tokens) == text
    return folder
