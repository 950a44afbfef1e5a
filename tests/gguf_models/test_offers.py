"""`pull` with no source, and with a repository of GGUFs but no quantisation."""

import json
import shlex

import pytest
from gguf import GGMLQuantizationType as Type

from colibrid.common.hub_ids import hub_id
from colibrid.common.sizes import GIB
from colibrid.formats.blocks import Blocks
from colibrid.formats.gguf.quant_names import quant_name_of
from colibrid.formats.gguf.reading import read_gguf
from colibrid.planning.forecast import Cpu, forecast, scaled, shape_of_files
from colibrid.planning.offers import Machine
from colibrid.planning.suggestions import SUGGESTIONS, suggest
from tests.support import tiny
from tests.support.gguf_files import write_gguf


@pytest.mark.parametrize(
    ("file", "model", "quant", "unsupported"),
    [
        ("Q4/Qwen_Qwen3-30B-A3B-Q4_K_M-00001-of-00002.gguf", "Qwen_Qwen3-30B-A3B", "Q4_K_M", None),
        ("GLM-4.5-Air-UD-Q8_K_XL.gguf", "GLM-4.5-Air", "UD-Q8_K_XL", None),
        ("a.i1-iq4_xs.gguf", "a.i1", "IQ4_XS", None),
        ("A-FP8-MXFP4_MOE.gguf", "A-FP8", "MXFP4_MOE", None),
        ("a-fp16.gguf", "a", "FP16", None),
        ("A-Q5_K_S-imatrix.gguf", "A-imatrix", "Q5_K_S", None),
        ("A-TQ2_0.gguf", "A", "TQ2_0", "TQ2_0"),
        ("A-Q4_0_4_8.gguf", "A", "Q4_0_4_8", "Q4_0_4_8"),
        ("A-IQ4_KSS.gguf", "A", "IQ4_KSS", "IQ4_KSS"),
        ("model-q4.gguf", "model", "Q4", None),
        ("A-Q4_K_M_imat.gguf", "A", "Q4_K_M_IMAT", None),
        ("QwQ-Compact.gguf", "QwQ-Compact", "", None),
    ],
)
def test_a_name_tells_the_quantisation(file, model, quant, unsupported):
    name = quant_name_of(file)
    assert (*name, name.unsupported_encoding) == (model, quant, unsupported)


def test_one_quantisation_stands_in_for_another(tmp_path, wide):
    small, large = (write_gguf(wide, tmp_path / f"{each.name}.gguf", each) for each in (Type.Q4_0, Type.F32))
    sample, own = (shape_of_files(Blocks(read_gguf(each))) for each in (small, large))
    rates = (1 << 30, 1e10, 1e9, 1 << 28, 1e11)
    assert forecast(scaled(sample, 1, sample.encoding), *rates) == forecast(sample, *rates)
    guess = forecast(scaled(sample, large.stat().st_size / small.stat().st_size, "f32"), *rates[:3])
    assert guess.tokens_per_second == pytest.approx(forecast(own, *rates[:3]).tokens_per_second, rel=0.15)


def test_few_cores_limit_a_type_with_a_codebook(tmp_path, wide):
    plain = shape_of_files(Blocks(read_gguf(write_gguf(wide, tmp_path / "m.gguf", Type.Q4_0))))
    looked_up = scaled(plain, 0.5, quant_name_of("m-UD-IQ2_XXS.gguf").encoding)

    def speed(shape, cpu):
        return forecast(shape, 1 << 30, 4e10, 1e9, cpu=cpu).tokens_per_second

    few, few_with_permutes, many = Cpu(1, False), Cpu(1, True), Cpu(32, False)
    assert speed(plain, few) == speed(plain, many)
    assert speed(looked_up, few) < speed(looked_up, few_with_permutes) < speed(plain, few) < speed(looked_up, many)


@pytest.mark.parametrize(
    ("ram_gib", "free_gib", "memory_rate", "recommended", "unfit"),
    [
        (4, 1000, 20e9, "OLMoE", 3),
        (28, 1000, 40e9, "Qwen3.6", 0),
        (28, 10, 40e9, "OLMoE", 7),
        (28, 1000, 1e9, "granite", 0),
        (700, 1000, 500e9, "GLM-5.2", 0),
    ],
)
def test_the_suggestion_suits_the_machine(ram_gib, free_gib, memory_rate, recommended, unfit):
    advice = suggest(Machine(ram_gib * GIB, 0, free_gib * GIB, memory_rate, 2e9, 0))
    assert recommended in advice.recommended
    assert sum(bool(each.problem) for each in advice.offers) == unfit


def test_the_table_adds_up():
    for each in SUGGESTIONS:
        assert hub_id(each.source) == each.source
        assert ":" not in each.source or 0.96 < (each.dense_gb + each.experts_gb) / each.download_gb < 1.01


@pytest.mark.slow
def test_suggestions_need_no_hub_and_no_daemon(sandbox, hub):
    result = sandbox.colibrid("pull", "--name", "mine", env={"COLIBRI_RAM": "200M"})
    assert result.stdout.endswith(f"\ncolibrid pull {SUGGESTIONS[0].source} --name mine\n")
    assert result.stdout.count("needs --ram") == len(SUGGESTIONS) - 1
    assert result.stderr.startswith("Estimates for 200.0 MiB of RAM")
    assert (hub, hub.starts, sandbox.socket.exists()) == ([], [], False)
    assert "need a SOURCE" in sandbox.colibrid("pull", "--compress", code=2).stderr


@pytest.fixture
def repository(hub, tmp_path):
    folder = tmp_path / "hub/acme/Parrot-GGUF"
    parrot = tiny.write_parrot(tmp_path / "parrot", [*b"Hey", tiny.END], **tiny.WIDE)
    for name, encoding in {"Q4_0": Type.Q4_0, "UD-Q4_0": Type.Q4_1, "F16": Type.F16, "Q8_1": Type.Q8_1}.items():
        write_gguf(parrot, folder / f"Parrot-{name}.gguf", encoding)
    write_gguf(parrot, folder / "Q8_0/Parrot-Q8_0.gguf", Type.Q8_0, tensors_per_file=12)
    (folder / "Parrot-Q5_0-00001-of-00002.gguf").write_bytes(b"G")
    (folder / "mmproj-F16.gguf").touch()
    return folder


def offers(sandbox, name="acme/Parrot-GGUF"):
    listed = json.loads(sandbox.colibrid("pull", name, "--json").stdout)
    return {each["source"].partition(":")[2]: each for each in listed["models"]}, listed["command"]


@pytest.mark.slow
def test_a_repository_is_listed_from_one_header(sandbox, hub, repository):
    listed, command = offers(sandbox)
    assert {quant: each["problem"] for quant, each in listed.items()} == {
        **dict.fromkeys(("Q4_0", "UD-Q4_0", "Q8_0", "F16")),
        "Q8_1": "Q8_1 is not supported",
        "Q5_0": "lacks Parrot-Q5_0-00002-of-00002.gguf",
    }
    assert listed["Q8_0"]["download_bytes"] == sum(each.stat().st_size for each in repository.glob("Q8_0/*"))
    speeds = [listed[quant]["tokens_per_second"] for quant in ("Q4_0", "Q8_0", "F16")]
    assert speeds[0] > speeds[1] > speeds[2] > 0
    assert (command, set(hub.ranged)) == ("colibrid pull acme/Parrot-GGUF:Q8_0", {"Parrot-Q4_0.gguf"})
    assert not list(sandbox.home.glob("models/*"))


@pytest.mark.slow
def test_the_last_line_is_the_command_to_run(sandbox, repository, tmp_path):
    target = tmp_path / "my models/parrot"
    lines = sandbox.colibrid("pull", "hf.co/acme/Parrot-GGUF", "--name=p", "--to", target).stdout.splitlines()
    assert [line.split()[0] for line in lines[:-2]] == ["QUANT", "Q5_0", "Q4_0", "UD-Q4_0", "Q8_0", "Q8_1", "F16"]
    pulled = json.loads(sandbox.run(*shlex.split(lines[-1]), "--json").stdout)["model"]
    assert (pulled["name"], pulled["quant"], pulled["path"].startswith(str(target))) == ("p", "Q8_0", True)
    assert "kept as it is" in sandbox.colibrid("pull", "acme/Parrot-GGUF", "--quant=int8", code=2).stderr
    for flags in ((), ("--yes",)):
        refusal = sandbox.client("run", "acme/Parrot-GGUF", "Hi", *flags, code=1).stderr
        assert "`colibrid pull acme/Parrot-GGUF`" in refusal


@pytest.mark.slow
def test_what_only_a_header_tells_is_marked_too(sandbox, repository, small):
    write_gguf(small, repository / "Parrot-Q4_K_M.gguf", Type.Q8_1)
    for folder in (repository, repository.with_name("Other-GGUF")):
        for quant in ("Q4_0", "Q6_K"):
            write_gguf(small, folder / f"Other-Model-{quant}.gguf", metadata={"general.architecture": "mamba"})
    listed, command = offers(sandbox)
    assert listed["Q4_K_M"]["problem"].endswith("is encoded as Q8_1, which is not supported")
    assert all("'mamba' is not supported" in listed[each]["problem"] for each in ("Model-Q4_0", "Q6_K"))
    assert (listed["Q4_0"]["problem"], command) == (None, "colibrid pull acme/Parrot-GGUF:Q8_0")
    assert "'mamba' is not supported" in sandbox.colibrid("pull", "acme/Other-GGUF", code=1).stderr


def test_a_listing_needs_no_daemon_and_no_empty_folder(sandbox, hub, tmp_path, small):
    write_gguf(small, tmp_path / "hub/acme/Small-GGUF/small-Q8_0.gguf", Type.Q8_0)
    assert f":Q8_0 --to {tmp_path}" in sandbox.colibrid("pull", "acme/Small-GGUF", "--to", tmp_path).stdout
    sandbox.colibrid("status", code=1)
