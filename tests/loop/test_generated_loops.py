"""Loops that are put together at random resume as if they had never stopped. The oracle is the run that did not."""

import random
import re
import textwrap

import pytest
import ranks
import scripts
import torch

LOOKS = [
    "{x} = torch.rand(())",
    "{x} = next(iter({loader}))",
    "{x} = sum({loader})",
    "{x} = sum(batch + torch.rand(()) for batch in {loader})",
    "for number, {x} in enumerate({loader}):\n    if number == 1:\n        break",
    "{x} = sum(batch * other for batch, other in zip(V, {loader}))",
]
PASSES = [
    "for a in {loader}:\n{body}",
    "for a, b in zip({loader}, {other}):\n{body}",
    "for a, b in zip({loader}, forever({other})):\n{body}",
    "for a in {loader}:\n    b = next(kept)\n{body}",
    "others = iter({other})\nfor a in {loader}:\n    b = next(others, None)\n    if b is None:\n"
    "        others = iter({other})\n        b = next(others)\n{body}",
    "for a in ahead({loader}, 1):\n{body}",
    "for a in ahead({loader}, 3):\n{body}",
    "for a, b in ahead(zip({loader}, {other}), 1):\n{body}",
    "fetcher = Prefetcher({loader})\nwhile (a := fetcher.next()) is not None:\n{body}",
    "for index, a in accelerator.enumerate({loader}):\n    if index == 2:\n        break\n{body}",
    "for b in {other}:\n    for a in {loader}:\n{inner_body}",
    "for file in (300, 400):\n    for a in script.numbers(file, 2):\n{inner_body}",
]


def generate(seed):
    """The source of a function `loop`. All that it draws or reads on its way goes into what it trains on."""
    choose = random.Random(seed)
    names = []

    def looks(loaders, feeds=True):
        lines = []
        for _ in range(choose.choice([0, 0, 1, 1, 2])):
            name = f"x{len(names)}" if feeds else "ignored"
            names.extend([name] * feeds)
            lines.append(choose.choice(LOOKS).format(x=name, loader=choose.choice(loaders)))
        return lines

    over_updates = choose.random() < 0.4
    saves_at = choose.choice(["end of the body"] * 4 + ["top of the body", "end of the epoch"])
    before = looks("AB")
    epoch = []
    for loader, other in choose.sample(["AC", "BD"], choose.choice([1, 1, 2])):
        epoch += looks([loader, "A", other])
        form = choose.choice(PASSES)
        values = ", ".join(["a", *["b"] * (" b " in form), *names])
        body = [f"script.train({values})", *looks("W", feeds=False)[:1]]
        if body[-1].endswith("rand(())") and saves_at != "end of the body" and re.search("ahead|Prefetcher", form):
            body.reverse()  # Otherwise the resume is warned of: see test_shapes.
        if saves_at == "top of the body":
            body.insert(0, "if accelerator.updates:\n    script.save()")
        elif saves_at == "end of the body":
            body.append("script.save()")
        body = textwrap.indent("\n".join(body), "    ")
        epoch.append(form.format(loader=loader, other=other, body=body, inner_body=textwrap.indent(body, "    ")))
    epoch += looks("WA", feeds=False) + ["script.save()"] * (saves_at == "end of the epoch")
    lines = [
        *(f"{name} = script.numbers({100 * at}, {choose.randint(2, 4)})" for at, name in enumerate("ABCDKVW")),
        "accelerator.resume()",
        "kept = forever(K)",
        *before,
        "while accelerator.updates < limit:" if over_updates else "for epoch in accelerator.epochs(3):",
        textwrap.indent("\n".join(epoch), "    "),
    ]
    return "def loop(accelerator, script):\n" + textwrap.indent("\n".join(lines), "    ")


def compiled(source, limit=1):
    space = {"torch": torch, "limit": limit, "__name__": "generated", **vars(scripts)}
    exec(source, space)
    return space["loop"]


def check(seed, folder, every=1):
    source = generate(seed)
    one_lap, _ = scripts.run(compiled(source), folder / "lap", False)
    found = scripts.faults(compiled(source, limit=3 * len(one_lap.seen)), folder, every)
    assert not found, "\n".join([source, *found[:4]])


@pytest.mark.parametrize("seed", range(30))
def test_generated_loop_resumes_from_each_save(seed, tmp_path):
    check(seed, tmp_path)


@pytest.mark.parametrize("size", [2, 3])
def test_generated_loops_resume_on_several_ranks(size, tmp_path):
    ranks.run(size, lambda: [check(seed, tmp_path / str(seed), every=3) for seed in range(100 * size, 100 * size + 6)])
