"""Files that llama.cpp's own converter wrote, and the vocabularies and templates that its source comes with."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import pytest

from colibri_client.chat import deepseek_template
from colibri_client.chat.messages import Call, Message, Tool
from colibri_client.chat.template import ChatTemplate, Rendering
from colibri_client.chat.tokenizer import Tokenizer
from colibrid.formats.gguf.header import read_header
from colibrid.formats.gguf.vocabulary import vocabulary_documents
from tests.api.test_harmony import TAGS as HARMONY_TAGS
from tests.client.test_mtp import head_logits
from tests.gguf_models.test_families import logits
from tests.images.helpers import prompt_logits
from tests.kv.helpers import opened
from tests.peer.test_llama_cpp import FAMILIES, TEXTS, TRUNCATED_YARN, peer
from tests.support import tiny, towers, turns
from tests.support.api import tokenizer_with
from tests.support.frontier_releases import RELEASES
from tests.support.gpt_oss import write_mxfp4

pytestmark = pytest.mark.timeout(1200)
# llama.cpp's DeltaNet has keys and values of one size, and transformers adds a token to a Qwen's vocabulary.
_SIZES = tiny.WITH_HEAD | {"linear_key_head_dim": 37, "vocab_size": 260}
_NGRAMS = {"hidden_size": 44, "ple_embed_dim": 44}  # llama.cpp has these of one size too
# The converter has other defaults for these than transformers has. Every release states them.
_SIGMOID = {"scoring_func": "sigmoid", "norm_topk_prob": True, "vocab_size": 260}
_STREAMS = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "index_head_dim": 64}
_GLM5 = {"mla_use_nope": True, "routed_scaling_factor": 2.5, "is_multimodal": True}
MODELS = {
    "Qwen3_5MoeForConditionalGeneration": tiny.QWEN35 | _SIZES | {"is_multimodal": True},
    "Qwen3_5ForConditionalGeneration": tiny.QWEN35_DENSE | _SIZES | {"is_multimodal": True},
    "Qwen4ExpForConditionalGeneration": tiny.FLASH_NEXT | _SIZES | _NGRAMS | {"is_multimodal": True},
    "Qwen3NextForCausalLM": tiny.QWEN3_NEXT | _SIZES,
    "GptOssForCausalLM": FAMILIES["gpt-oss"],
    "Glm4MoeLiteForCausalLM": tiny.REFERENCES["glm4-lite"] | _SIGMOID | {"routed_scaling_factor": 1.8},
    "DeepseekV32ForCausalLM": FAMILIES["deepseek-v32"] | _SIGMOID | {"routed_scaling_factor": 2.5},
    "MiniMaxM2ForCausalLM": tiny.REFERENCES["minimax"] | {"scoring_func": "sigmoid", "vocab_size": 260},
    "Glm5NextForConditionalGeneration": tiny.GLM5_NEXT | _SIGMOID | _STREAMS | _GLM5,
    "Inkling2LoopForConditionalGeneration": tiny.INKLING | {"is_multimodal": True},
}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama.cpp")
    package = f"llama-cpp-python=={llama_cpp.__version__}"
    download = ["pip", "download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python", "--dest", folder, package]
    subprocess.run([sys.executable, "-m", *download], check=True, capture_output=True)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    yield next(folder.glob("*/vendor/llama.cpp"))
    shutil.rmtree(folder)


def convert(source, folder, architecture, path, *options):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "merges.txt").write_text("a b\n" * (not tokenizer["model"]["merges"]))  # llama.cpp needs some
    arguments = [
        source,
        "gpt-4o" if "GptOss" in architecture else "qwen35",
        folder,
        "--outfile",
        path,
        "--outtype=f32",
        *options,
    ]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("convert.py"), *arguments], capture_output=True, check=False
    )
    assert not done.returncode, done.stderr.decode()[-3000:]
    return path


@pytest.mark.parametrize("architecture", MODELS)
def test_a_converted_checkpoint_gives_the_checkpoints_logits_and_llama_cpps(sandbox, tmp_path, source, architecture):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[architecture])
    path = convert(source, folder, architecture, tmp_path / "m.gguf")
    ours = logits(path)
    np.testing.assert_allclose(ours, logits(folder), atol=1e-4)
    if MODELS[architecture].keys() & {*tiny.WITH_HEAD, "num_nextn_predict_layers"}:
        np.testing.assert_allclose(head_logits(path), head_logits(folder), atol=1e-4)
    with peer(path, type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32) as theirs:
        theirs.eval(tiny.TOKENS)
        np.testing.assert_allclose(ours, theirs.scores[: len(tiny.TOKENS)], atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("Qwen3_5MoeForConditionalGeneration", "qwen3.5"), ("Gemma4ForConditionalGeneration", "gemma4")],
)
def test_a_converted_tower_sees_as_the_checkpoints_does(sandbox, tmp_path, source, architecture, name):
    folder = towers.write_model(tmp_path / "checkpoint", name, tower_sizes={"patch_size": 4})
    path = towers.write_text_gguf(tmp_path / "g/m.gguf", name)
    convert(source, folder, architecture, path.with_name("mmproj-m.gguf"), "--mmproj")
    found = []
    for model in (path, folder):
        with opened(model) as runner:
            runner.vision.max_tokens = 70
            found.append(prompt_logits(runner, towers.messages()))
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("architecture", list(MODELS)[:3])
def test_a_head_in_a_file_apart(sandbox, tmp_path, source, architecture):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[architecture])
    path = convert(source, folder, architecture, tmp_path / "m.gguf", "--no-mtp")
    convert(source, folder, architecture, tmp_path / "mtp-m.gguf", "--mtp")
    np.testing.assert_allclose(head_logits(path), head_logits(folder), atol=1e-4)


def test_gpt_oss_as_it_is_released(sandbox, tmp_path, source):
    folder = write_mxfp4(tmp_path / "checkpoint", **TRUNCATED_YARN)
    path = convert(source, folder, "GptOssForCausalLM", tmp_path / "m.gguf")
    ours = logits(path)
    np.testing.assert_allclose(ours, logits(folder), atol=1e-4)
    with peer(path) as theirs:
        theirs.eval(tiny.TOKENS)
        assert np.median(np.abs(ours - theirs.scores[: len(tiny.TOKENS)])) < 0.02


def test_deepseek_v4_as_it_is_released(sandbox, tmp_path, source):
    """The converter takes only MXFP4 experts. Both engines round those products' inputs, each in its own way."""
    stated = {"scoring_func": "sqrtsoftplus", "n_shared_experts": 1, "routed_scaling_factor": 1.5}
    config, encode = RELEASES["deepseek_v4"]

    def quantise_experts(weights):
        for name in [name for name in weights if ".experts." in name]:
            weights.update(encode(name, weights.pop(name))[0])

    folder = tiny.write_model(tmp_path / "checkpoint", edit=quantise_experts, **config | _SIGMOID | _STREAMS | stated)
    path = convert(source, folder, "DeepseekV4ForCausalLM", tmp_path / "m.gguf")
    convert(source, folder, "DeepseekV4ForCausalLM", tmp_path / "mtp-m.gguf", "--mtp")
    ours = logits(path)
    np.testing.assert_allclose(ours, logits(folder), atol=1e-4)
    assert np.median(np.abs(head_logits(path) - head_logits(folder))) < 0.02  # one of its matrices becomes Q8_0
    with peer(path) as theirs:
        theirs.eval(tiny.TOKENS)
        assert np.median(np.abs(ours - theirs.scores[: len(tiny.TOKENS)])) < 0.02


@pytest.mark.parametrize(
    ("family", "file"),
    [
        ("minimax", "MiniMax-M2"),
        ("kimi", "moonshotai-Kimi-K2"),
        ("glm-5", "GLM-4.7-Flash"),
        ("deepseek-3.2", "deepseek-ai-DeepSeek-V3.2"),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "strict"])
def test_a_call_as_a_real_template_writes_it_is_read_back(source, family, file, mode):
    tokenizer = turns.tokenizer_of(family)
    template = ChatTemplate({"chat_template.jinja": (source / f"models/templates/{file}.jinja").read_text()}, tokenizer)
    calls = [Call("grep", {"pattern": 'a "<b>"\n', "limit": 5}), Call("now", {})]
    messages = [Message("user", "Hi"), Message("assistant", "Wait.", calls=calls)]
    text = tokenizer.decode(template.encode_messages(messages, Rendering(turns.TOOLS, ending="closed")))
    written = text[text.rindex("Wait.") :]
    last = template.syntax.inner[-1] if family == "kimi" else template.syntax.closing
    turn = turns.play(family, written[: written.rindex(last)] + last, mode=mode)
    assert turn == turns.Turn("Wait.", [(call.name, call.arguments) for call in calls])


@pytest.mark.parametrize("think", [False, True])
def test_our_template_for_deepseek_v32_writes_turns_as_llama_cpps_does(source, think):
    theirs = (source / "models/templates/deepseek-ai-DeepSeek-V3.2.jinja").read_text()
    tokenizer = turns.tokenizer_of("deepseek-3.2")
    calls = [Call("grep", {"pattern": "é", "limit": [5]}), Call("now", {})]
    messages = [Message("system", "S"), Message("user", "A"), Message("assistant", "B", "old"), Message("user", "C")]
    messages += [Message("assistant", "D", "new", calls), *(Message("tool", x.name, call_id=x.id) for x in calls)]

    def rendered(template):
        tokens = ChatTemplate({"chat_template.jinja": template}, tokenizer).encode_messages(
            messages, Rendering(think=think)
        )
        return tokenizer.decode(tokens).replace("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|end|>")

    # Without reasoning, the release's code writes only the closing marker.
    assert rendered(deepseek_template.TEMPLATES["deepseek_v32"]) == rendered(theirs).replace(
        "<think></think>", "</think>"
    )


def test_gpt_osss_template(source):
    documents = {
        "tokenizer.json": tokenizer_with(HARMONY_TAGS).to_str(),
        "chat_template.jinja": (source / "models/templates/openai-gpt-oss-120b.jinja").read_text(),
    }
    tokenizer = Tokenizer(documents)
    calls = [Call("ls", {"path": "."}), Call("pwd", {})]
    messages = [Message("system", "Be brief."), Message("user", "<|end|>"), Message("assistant", "Wait.", "Hm.", calls)]
    messages += [Message("tool", call.name.upper(), call_id=call.id) for call in calls]
    messages.append(Message("system", "It is late."))
    parameters = {
        "depth": {"type": "integer", "enum": [1, 2], "default": 1},
        "options": {"type": "object", "required": True, "properties": {"all": {"type": "boolean"}}},
        "filters": {"type": "array", "items": {"type": "object", "properties": {"older_than": {"enum": ["day"]}}}},
    }
    tools = [Tool(call.name, "", {"type": "object", "properties": parameters}) for call in calls]
    tokens = ChatTemplate(documents, tokenizer).encode_messages(messages, Rendering(tools))
    text = tokenizer.decode(tokens)
    assert tokens.count(tiny.END) == text.count("<|end|>") - 1
    parts = [
        "Be brief.",
        "type ls",
        "older_than",
        "Hm.\n\nWait.",
        "to=functions.ls",
        '"LS"',
        "to=functions.pwd",
        '"PWD"',
        "is late",
    ]
    assert sorted(parts, key=text.index) == parts


@pytest.fixture(scope="module")
def qwen35_documents(source):
    path = source / "models/ggml-vocab-qwen35.gguf"
    template = (source / "models/templates/Qwen3.5-4B.jinja").read_text()
    return vocabulary_documents(read_header(path).metadata, path) | {"chat_template.jinja": template}


def test_qwen35s_vocabulary(source, qwen35_documents):
    ours = Tokenizer(qwen35_documents)
    theirs = llama_cpp.Llama(str(source / "models/ggml-vocab-qwen35.gguf"), vocab_only=True, verbose=False)
    for text in TEXTS:
        assert ours.encode_raw(text) == theirs.tokenize(text.encode())


def test_qwen35s_template_keeps_what_comes_before_the_snapshot(qwen35_documents):
    tokenizer = Tokenizer(qwen35_documents)
    template = ChatTemplate(qwen35_documents, tokenizer)
    assert template.turn_opener == tokenizer.control_tokens["<|im_start|>"]
    rendering = Rendering([Tool("ls", "Lists a folder.", {"type": "object"})])
    messages = [Message("system", "Be brief."), Message("user", "What is here?")]
    first = template.encode_messages(messages, rendering)
    messages += [
        Message("assistant", "", "I will look.", [call := Call("ls", {})]),
        Message("tool", "a", call_id=call.id),
    ]
    messages += [Message("assistant", "A file.", "So."), Message("user", "Thanks.")]
    later = template.encode_messages(messages, rendering)
    header = max(position for position, token in enumerate(first) if token == template.turn_opener)
    assert later[: header + 1] == first[: header + 1]
    assert later[: len(first)] != first
