"""llama-server's own routes, and filling in the middle on every route that can."""

from contextlib import closing

import ollama
import pytest

from colibri_client.chat.context import Context
from colibri_client.chat.infill import Infill, SourceFile
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.generation.infill import LineLimiter, LineLimits, sure_tokens
from tests.support import tiny
from tests.support.api import TEMPLATE, Server, tokenizer_with, write_agent
from tests.support.sandbox import Sandbox

PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = TAGS = [
    f"<|{name}|>" for name in ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep")
]
# As llama.vim sends it.
EDITORS = {
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()",
    "input_extra": [{"filename": "a.py", "text": "A = 1\n", "time": 0}],
    "prompt": "    ",
    "n_predict": 128,
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", "timings/prompt_n", "truncated"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_agent(tmp_path_factory.mktemp("models") / "coder")
    tokenizer_with(TAGS).save(str(folder / "tokenizer.json"))
    with pytest.MonkeyPatch.context() as patch, closing(Sandbox(tmp_path_factory.mktemp("api"))) as sandbox:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        with closing(Server(sandbox, folder, "--seed=1", "--context=999", is_scripted=True)) as server:
            yield server


def post(server, route, **body):
    return server.http.post(route, json=body).raise_for_status().json()


def test_the_context_is_the_one_that_the_server_allows(server):
    properties = server.http.get("/props").json()
    assert (properties["default_generation_settings"]["n_ctx"], properties["chat_template"]) == (999, TEMPLATE)
    assert [(each.context_length, each.task) for each in server.openai.models.list()] == [(999, "generation")]
    assert server.http.get("/props?model=absent").status_code == 404


def test_text_goes_to_tokens_and_back(server):
    tokens = post(server, "/tokenize", content=f"é{MIDDLE}")["tokens"]
    assert tokens == tokenizer_with(TAGS).encode(f"é{MIDDLE}").ids
    assert post(server, "/detokenize", tokens=tokens) == {"content": f"é{MIDDLE}"}
    assert post(server, "/tokenize", content=MIDDLE, parse_special=False)["tokens"] == list(MIDDLE.encode())
    pieces = post(server, "/tokenize", content=f"aé{MIDDLE}", with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9], MIDDLE]
    for tokens, cause in [([9999], "no token 9999"), ([-1], ">= 0"), ("a", "Expected `array`")]:
        assert cause in server.http.post("/detokenize", json={"tokens": tokens}).json()["error"]["message"]


def test_the_middle_ends_where_another_file_would_begin(server):
    server.script(f"1 + 1{FILE}more", TAGS)
    reply = server.openai.completions.create(model="", prompt="x = ", suffix="\ny")
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("1 + 1", "stop", 9)
    assert ollama.Client(server.url).generate("coder", "x = ", suffix="\ny").response == "1 + 1"
    whole = post(server, "/infill", input_prefix="x = ", input_suffix="\ny")
    assert (whole["content"], whole["stop_type"], whole["tokens_evaluated"]) == ("1 + 1", "eos", 9)
    streamed = server.http.post("/infill", json={"input_prefix": "x", "input_suffix": "", "stream": True}).text
    assert (streamed.count('"stop":false'), streamed.count('"stop":true'), "DONE" in streamed) == (5, 1, False)


def test_an_editors_requests_are_honoured(server):
    server.script("a\n    b\n  c\n", TAGS)
    assert post(server, "/infill", **EDITORS | {"samplers": []})["content"] == "a\n    b\n  "
    assert post(server, "/infill", **EDITORS | {"samplers": [], "t_max_predict_ms": 1e-6})["content"] == "a"
    assert post(server, "/infill", **EDITORS | {"samplers": [], "n_predict": 0})["content"] == ""
    server.script("", TAGS)
    sure = post(server, "/infill", **EDITORS | {"logit_bias": [[ord("z"), 100]], "n_predict": 3})
    assert (sure.keys(), sure["content"]) == (set(EDITORS["response_fields"]), "zzz")
    assert post(server, "/infill", **EDITORS)["content"] == ""  # A random model is sure of nothing.
    assert "samplers" in server.http.post("/infill", json=EDITORS | {"samplers": ["xtc"]}).json()["error"]["message"]


def test_source_text_never_becomes_a_control_token():
    def prompt(tags):
        tokenizer = Tokenizer(tiny.documents() | {"tokenizer.json": tokenizer_with(tags).to_str()})
        tokens = Infill(MIDDLE, "s", [SourceFile("a.py", FILE)]).prompt(tokenizer, Context(999))
        return tokenizer.decode(tokens), sum(token > 255 for token in tokens)

    middle = f"{PREFIX}{MIDDLE}{SUFFIX}s{MIDDLE}"
    assert prompt(TAGS) == (f"{REPOSITORY}project\n{FILE}a.py\n{FILE}{FILE}current\n{middle}", 6)
    assert prompt(TAGS[:3]) == (f"{FILE}\n\n{middle}", 3)


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ({"return": 0.9, "END": 0.1}, {"return": 0.9, "END": 0.1}),
        ({"return": 0.8, "END": 0.2}, {"END": 0.2}),
        ({"ret": 0.25, "if": 0.375, "return": 0.375}, {"return": 0.625, "if": 0.375}),
        ({"a": 0.75, "b": 0.25}, {"a": 0.75}),
        (dict.fromkeys("abcdefgh", 0.125), {"END": 1.0}),
    ],
)
def test_the_infill_sampler_keeps_what_the_model_is_sure_of(candidates, expected):
    assert sure_tokens(candidates, {"END"}, str.encode) == expected


@pytest.mark.parametrize("size", [1, 2, 5, 99])
def test_a_line_that_is_indented_less_ends_the_text_however_it_is_cut(size):
    text, limiter, shown = "a\r\n\r\n\t\tb\n c\n  d", LineLimiter(LineLimits(indent=2)), ""
    for start in range(0, len(text), size):
        shown += "" if limiter.is_reached else limiter.feed(text[start : start + size])
    assert shown == "a\r\n\r\n\t\tb\n "
