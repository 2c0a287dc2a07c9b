"""The examples, run as their docstrings say."""

import json
import re
from pathlib import Path

import launches
import torch

import paceline

ROOT = Path(__file__).parents[1]


def output(name, *arguments):
    done = launches.run("launch", "--num_processes", 2, ROOT / "examples" / name, *arguments, forking=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_images(tmp_path):
    printed = output("classify_images.py", "--project_dir", tmp_path, "--epochs", 3)
    right = int(re.search(r"epoch 2: (\d+) of 297 right", printed)[1])
    logged = [json.loads(line) for file in tmp_path.glob("digits/*.jsonl") for line in file.read_text().splitlines()]
    assert right > 200 and round(logged[-1]["accuracy"] * 297) == right


def test_skorch(tmp_path):
    assert "{'lr': 0.3}, 301 predictions for 301 rows" in output("skorch_search.py", tmp_path / "best.pickle")


def test_sharded_fine_tuning_of_a_small_model_of_the_same_kind(tmp_path):
    import transformers

    letters = {letter: number for number, letter in enumerate(["<|endoftext|>", *"abcdefgh"])}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path / "tiny")
    config = transformers.GPT2Config(
        vocab_size=len(letters), n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "book.txt").write_text("abcdefgh" * 40)
    options = ["--model", tmp_path / "tiny", "--context", 8, "--updates", 10, "--project_dir", tmp_path]
    before, after = map(
        float, re.findall(r"perplexity (\S+)", output("finetune_gpt2.py", tmp_path / "book.txt", *options))
    )
    start, tuned = (transformers.GPT2LMHeadModel.from_pretrained(tmp_path / it) for it in ("tiny", "model"))
    tokens = torch.arange(1, 9)[None]
    assert after <= before and tuned(tokens, labels=tokens).loss < start(tokens, labels=tokens).loss


def test_api_reference_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    names = {*paceline.__all__, *(it for it in dir(paceline.Accelerator) if not it.startswith("_"))}
    assert [name for name in sorted(names) if not re.search(rf"`{name}\b", page)] == []
