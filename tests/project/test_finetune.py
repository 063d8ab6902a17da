"""The main job, on a small model with the real tokenizer."""

import re
import runpy
import shutil

import pytest

import instep
from support import INSTEP, ROOT, Job

read_text = runpy.run_path(str(ROOT / "examples" / "corpus.py"))["read_text"]
TEXT = "Déjà vu,\nnaïve café.\n"


def test_it_lowers_the_held_out_loss_and_saves_a_plain_model(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=32)
    start = transformers.GPT2LMHeadModel(config)
    for part in tokenizer, start:
        part.save_pretrained(tmp_path / "start")
    checkpoint = tmp_path / "end" / "checkpoint"
    shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v1", checkpoint)
    job = Job(
        *(*INSTEP, "run", "--replicas", 2, ROOT / "examples" / "finetune.py"),
        *("--model", tmp_path / "start", "--output", tmp_path / "end"),
        *("--steps", 20, "--length", 32, "--lr", 0.02, "--save-every", 10),
    ).succeed()
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", job.stdout).groups())
    assert after < before - 1
    assert instep.load(checkpoint / "save-000001")["step"] == 7
    assert instep.load(checkpoint) == {"step": 20}
    assert f"The earlier run stays in {checkpoint}/save-000001." in job.stdout
    assert "tokens/s" in job.stderr
    assert "ran on the CPU" not in job.stderr
    end, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "end", output_loading_info=True
    )
    assert not any(report.values())
    assert end.lm_head.weight is end.transformer.wte.weight
    assert not end.lm_head.weight.equal(start.lm_head.weight)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_texts_that_say_their_encoding_are_read(tmp_path, encoding, newline):
    path = tmp_path / "text"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-16-le", "Plain words, and no mark before them.\n"),
        ("shift_jis", "朝、私たちは川へ行き、夕方には家で古い手紙を読みました。\n"),
    ],
    ids=["utf-16-le", "shift_jis"],
)
def test_other_encodings_are_detected(tmp_path, encoding, text):
    path = tmp_path / "text"
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == text


def test_a_named_encoding_overrules(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(TEXT.encode())
    assert read_text(path, "latin-1") == TEXT.encode().decode("latin-1")
    with pytest.raises(SystemExit, match="is not ascii, at line 1"):
        read_text(path, "ascii")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (bytes(range(256)) * 9, "name its --encoding"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
    ],
    ids=["missing", "empty", "binary", "blank"],
)
def test_an_empty_or_missing_text_is_one_line(tmp_path, content, message):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\A[^\n]*{message}[^\n]*\Z"):
        read_text(path)
