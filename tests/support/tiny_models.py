"""Tiny random chat models, saved as ordinary Hugging Face folders."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

END = 0
CHATML = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
_SIZE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
}
ARCHITECTURES = {
    "llama": _SIZE,
    "qwen2": _SIZE,
    "qwen3": _SIZE,
    "mistral": {**_SIZE, "sliding_window": 6},
    "gemma3_text": {
        **_SIZE,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048},
    # These cannot take a tree mask: positions from the mask, capped scores, and a convolution.
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gemma2": {**_SIZE, "sliding_window": 6},
    "lfm2": {**_SIZE, "layer_types": ["conv", "full_attention"]},
}


def tokenizer(template=CHATML):
    """A token for each byte, and one for "ab", so that a word can be spelled in two ways."""
    pieces = ["<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|end|>",
        bos_token="<|start|>",
        pad_token="<|end|>",
        chat_template=template,
    )


def save_model(folder, architecture="llama", template=CHATML, words=None, **sizes):
    words = words or tokenizer(template)
    words.save_pretrained(folder)
    config = AutoConfig.for_model(
        architecture,
        vocab_size=len(words),
        eos_token_id=words.eos_token_id,
        pad_token_id=END,
        bos_token_id=1,
        # Wide enough that a wrong mask or position moves the logits well past any tolerance.
        initializer_range=0.2,
        **ARCHITECTURES.get(architecture, _SIZE) | sizes,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


_VISION = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
_QWEN_VISION = {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
WRAPPERS = {
    "gemma3": ({}, {**_SIGLIP, "patch_size": 14}),
    "mistral3": ({"model_type": "ministral3"}, {**_SIGLIP, "model_type": "pixtral"}),
    "qwen3_vl": ({"rope_parameters": _MROPE}, {**_QWEN_VISION, "deepstack_visual_indexes": [0]}),
    "qwen3_5": (
        {
            "layer_types": ["linear_attention", "full_attention"],
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        },
        _QWEN_VISION,
    ),
}


def save_multimodal(folder, architecture):
    """A text model in its wrapper, in several shards and with a processor's file."""
    words, (text, vision) = tokenizer(), WRAPPERS[architecture]
    words.save_pretrained(folder)
    ids = {"vocab_size": len(words), "eos_token_id": END, "pad_token_id": END, "bos_token_id": 1}
    text = {**_SIZE, **ids, "initializer_range": 0.2, **text}
    config = AutoConfig.for_model(architecture, text_config=text, vision_config=dict(vision))
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder, max_shard_size="100KB")
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return str(folder)
