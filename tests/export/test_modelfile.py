"""The Modelfile leaves a tokenizer to Ollama's converter only if that gets it right."""

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from rftkit.export.model import export_model
from rftkit.export.ollama import converts_tokenizer
from tests.support.shipping import trained_project
from tests.support.tiny_models import tokenizer

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def splitting(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


@pytest.mark.parametrize(
    ("splitter", "is_known"),
    [
        (splitting(PRETOKENIZE_REGEX), True),
        (splitting(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), True),  # Llama 3's
        (splitting(r"\p{L}+|\p{N}{1,2}"), False),
        (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES]), False),  # SmolLM2's
        (pre_tokenizers.Metaspace(), False),
    ],
)
def test_which_tokenizers_it_converts(tmp_path, splitter, is_known):
    core = tokenizer().backend_tokenizer
    core.pre_tokenizer = splitter
    core.save(str(tmp_path / "tokenizer.json"))

    assert converts_tokenizer(tmp_path) == is_known


def test_another_needs_a_gguf_file(tmp_path, tmp_path_factory):
    run_dir, said = trained_project(tmp_path_factory) / "runs" / "default", []
    export_model(run_dir, "latest", "float32", tmp_path / "out", said.append)

    lines = (tmp_path / "out" / "Modelfile").read_text().splitlines()
    assert [line for line in lines if line.startswith("FROM")] == ["FROM ./model.gguf"]
    assert "--outfile model.gguf" in "".join(said)
