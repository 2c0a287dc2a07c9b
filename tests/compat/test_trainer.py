"""`Trainer` and trl's trainers through kills, signals and resizes. The oracle is the run that nothing disturbed."""

import functools
import inspect
import json
import os
import shutil
from pathlib import Path

import launches
import pytest
import ranks
import saving
import torch
import trainers
from trainers import FSDP, SHARDS

from paceline import ConfigurationError, ConfigurationWarning, DamagedCheckpointError
from paceline.cli.main import main

STOCK = {"PACELINE_STOCK_TRAINER": "1"}
JOBS = {
    "ddp": {},
    "fsdp": FSDP,
    "shards": SHARDS,
    "lora": {"kind": "lora"},
    "stream": {"kind": "stream"},
    "table stream": {"kind": "table stream"},
    "sft": {"kind": "sft"},
    "dpo": {"kind": "dpo"},
    "evaluated": {"eval_strategy": "epoch"},
}


@pytest.fixture
def on(reused_ranks):
    """`on(size, folder, ...)` gives each rank's `trainers.run`."""
    return lambda size, *args, **kwargs: reused_ranks.run(size, functools.partial(trainers.run, *args, **kwargs))


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name != "_paceline_history")


def assert_same(resumed, whole):
    assert torch.equal(resumed.weights, whole.weights)
    assert resumed.seen == {step: whole.seen[step] for step in resumed.seen}
    assert resumed.step == whole.step


@pytest.mark.parametrize("name", JOBS)
def test_signal_saves_on_all_ranks_and_each_save_resumes_bit_for_bit(on, tmp_path, name):
    whole = on(2, tmp_path / "whole", save_steps=2, **JOBS[name])[0]
    stopped = on(2, tmp_path / "run", fault=(4, trainers.signal_last_rank), **JOBS[name])
    assert [(rank.code, rank.step) for rank in stopped] == [(75, stopped[0].step)] * 2
    assert names(tmp_path / "run") == [f"checkpoint-{stopped[0].step}"]
    # Step 4 ends the first epoch, and step 9 the run.
    for resume in (True, *(str(tmp_path / f"whole/checkpoint-{step}") for step in (4, 6, 9))):
        resumed = on(2, tmp_path / "run", resume, **JOBS[name])[0]
        assert_same(resumed, whole)
        assert not resumed.warnings
        assert resumed.logs == whole.logs


def test_grpo_resumes_among_generations_that_it_trains_on_twice_and_refuses_a_resize(on, reused_ranks, tmp_path):
    whole = on(2, tmp_path, kind="grpo", save_steps=3, max_steps=5)[0]
    resumed = on(2, tmp_path / "resumed", str(tmp_path / "checkpoint-3"), kind="grpo", max_steps=5)[0]
    assert torch.equal(resumed.weights, whole.weights)

    def resized():
        with pytest.raises(ConfigurationError, match=r"groups its generations.*Resume on 2"):
            trainers.run(tmp_path, True, kind="grpo")

    reused_ranks.run(1, resized)


def test_run_is_that_of_a_stock_trainer_and_each_loads_the_others_checkpoints(on, tmp_path):
    stock = on(2, tmp_path / "stock", env=STOCK, save_steps=2)[0]
    ours = on(2, tmp_path / "ours", save_steps=2)[0]
    assert_same(ours, stock)
    assert ours.logs == stock.logs
    theirs = sorted(os.listdir(tmp_path / "stock/checkpoint-6"))
    assert sorted(os.listdir(tmp_path / "ours/checkpoint-6")) == sorted([*theirs, "paceline", "paceline.json"])
    assert_same(on(2, tmp_path / "a", str(tmp_path / "ours/checkpoint-6"), env=STOCK)[0], stock)
    assert_same(on(2, tmp_path / "b", str(tmp_path / "stock/checkpoint-6"))[0], stock)


def test_kill_during_a_save_leaves_only_whole_checkpoints(on, tmp_path):
    jobs = {name: JOBS[name] | {"save_steps": 3} for name in ("ddp", "fsdp", "lora", "stream", "sft", "dpo")}
    for name, settings in jobs.items():
        whole = on(2, tmp_path / name / "whole", **settings)[0]
        # The files of a save are on the disk by the time of this fault, and only its commit is missing.
        folder = tmp_path / name / "killed"
        shutil.copytree(tmp_path / name / "whole/checkpoint-3", folder / "checkpoint-3")
        shutil.copytree(tmp_path / name / "whole/checkpoint-6", folder / ".paceline-staging/checkpoint-6")
        (folder / ".paceline-staging/checkpoint-6/paceline.json").unlink()
        resumed = on(2, folder, True, **settings)[0]
        assert_same(resumed, whole)
        assert min(resumed.seen) == 3
        assert names(folder) == ["checkpoint-3", "checkpoint-6", "checkpoint-9"]


def test_launcher_restarts_a_job_that_was_killed_in_a_save_and_it_resumes_by_itself(on, tmp_path):
    whole = on(2, tmp_path / "whole")[0]
    shutil.copytree(tmp_path / "whole/checkpoint-9", tmp_path / "run/checkpoint-90")  # Of an earlier experiment.
    script = f"""
import os, sys, torch
sys.path.insert(0, {str(Path(trainers.__file__).parent)!r})
import trainers
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
result = trainers.run("run", fault=(6, trainers.die_in_the_next_save) if is_first else None, save_steps=3)
if os.environ["RANK"] == "0":
    torch.save(vars(result), "result.pt")
"""
    arguments = "launch", "--cpu", "--num_processes", 2, "--max_restarts", 1, launches.script(tmp_path, script)
    command = launches.run(*arguments, cwd=tmp_path, forking=True)
    assert command.returncode == 0, command.stderr
    result = torch.load(tmp_path / "result.pt")
    assert torch.equal(result["weights"], whole.weights)
    assert min(result["seen"]) == 3


@pytest.mark.parametrize("damage", [saving.flip, saving.cut, Path.unlink])
def test_damaged_checkpoint_is_passed_over_or_refused(on, reused_ranks, tmp_path, damage):
    whole = on(1, tmp_path, save_steps=3)[0]
    damage(tmp_path / "checkpoint-9/optimizer.pt")
    damage(tmp_path / "checkpoint-6/model.safetensors")

    def named():
        with pytest.raises(DamagedCheckpointError, match=r"checkpoint-9/optimizer\.pt is"):
            trainers.run(tmp_path, str(tmp_path / "checkpoint-9"))

    reused_ranks.run(1, named)
    resumed = on(1, tmp_path, True, save_steps=3)[0]
    assert_same(resumed, whole)
    assert min(resumed.seen) == 3
    (warning,) = resumed.warnings
    assert "checkpoint-9/optimizer.pt" in warning and "checkpoint-6/model.safetensors" in warning
    assert names(tmp_path) == [
        "checkpoint-3",
        "checkpoint-6",
        "checkpoint-9",
        "damaged-checkpoint-6",
        "damaged-checkpoint-9",
    ]


@pytest.mark.parametrize("name", [name for name in JOBS if name != "evaluated"] + ["drop last", "stream drop last"])
def test_resized_run_keeps_its_updates(on, tmp_path, name):
    dropping = {"dataloader_drop_last": True, "kind": "stream" if "stream" in name else "rows"}
    settings = JOBS.get(name, dropping) | {"dropout": 0.0, "save_steps": 2, "optim": "sgd", "learning_rate": 0.3}
    whole = on(2, tmp_path / "whole", **settings)
    for size in (3,) if "fsdp" in settings else (1, 3):  # `Trainer` refuses FSDP on one process.
        resumed = on(size, tmp_path / str(size), str(tmp_path / "whole/checkpoint-2"), **settings)
        torch.testing.assert_close(resumed[0].weights, whole[0].weights, atol=1e-5, rtol=1e-4)
        assert resumed[0].step == 9 and not resumed[0].warnings
        for step in range(2, 9):
            assert {row for rank in resumed for row in rank.seen[step]} == {
                row for rank in whole for row in rank.seen[step]
            }
        for key in ("loss", "learning_rate"):
            assert [entry[key] for entry in resumed[0].logs] == pytest.approx(
                [entry[key] for entry in whole[0].logs], 1e-3
            )
    back = on(2, tmp_path / "back", str(tmp_path / "3/checkpoint-6"), **settings)[0]
    torch.testing.assert_close(back.weights, whole[0].weights, atol=1e-5, rtol=1e-4)


def test_stock_checkpoint_resumes_on_another_number(on, tmp_path):
    whole = on(2, tmp_path, env=STOCK, dropout=0.0, save_steps=2)[0]
    resumed = on(3, tmp_path / "resumed", str(tmp_path / "checkpoint-6"), dropout=0.0)[0]
    torch.testing.assert_close(resumed.weights, whole.weights, atol=1e-4, rtol=1e-3)


def test_other_arguments_keep_the_position_and_say_what_changes(on, tmp_path):
    first = on(2, tmp_path, max_steps=-1, num_train_epochs=1, save_steps=1)
    arguments = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 2}
    (resumed,) = on(1, tmp_path / "resumed", str(tmp_path / "checkpoint-1"), **arguments)
    rows = [row for rank in first for row in rank.seen[0]] + [row for step in resumed.seen.values() for row in step]
    assert sorted(rows) == list(range(trainers.ROWS))
    assert "Updates had 12 samples and now have 4" in resumed.warnings[0]


@pytest.mark.parametrize("name", ["ddp", "lora", "stream", "sft", "dpo"])
def test_reproducible_run_has_the_same_bits_on_any_number(tmp_path, name, reproducible_ranks):
    def on(size, *args):
        env = {"PACELINE_GLOBAL_BATCH_SIZE": "15", "PACELINE_REPRODUCIBLE": "1"}
        return reproducible_ranks.run(
            size, functools.partial(trainers.run, *args, env=env, save_steps=4, **JOBS[name])
        )[0]

    whole = on(1, tmp_path / "whole")
    assert len(whole.seen[0]) == 15 * (1 + (name == "dpo"))
    assert torch.equal(on(3, tmp_path / "three").weights, whole.weights)
    assert torch.equal(on(3, tmp_path / "resumed", str(tmp_path / "whole/checkpoint-4")).weights, whole.weights)


@pytest.fixture(scope="module")
def reproducible_ranks():
    """Apart from the others, because the setting changes torch's own."""
    with ranks.Reused() as reused:
        yield reused


def test_global_batch_is_the_token_weighted_update_of_a_stock_trainer(on, tmp_path):
    settings = {"dropout": 0.0, "optim": "sgd", "learning_rate": 0.3}
    (stock,) = on(1, tmp_path / "stock", env=STOCK, gradient_accumulation_steps=5, **settings)
    ours = on(3, tmp_path / "ours", env={"PACELINE_GLOBAL_BATCH_SIZE": "15"}, **settings)[0]
    torch.testing.assert_close(ours.weights, stock.weights, atol=1e-5, rtol=1e-4)


def test_final_train_loss_is_that_of_all_ranks_when_their_shares_are_uneven(on, tmp_path):
    settings = {"dropout": 0.0, "optim": "sgd", "learning_rate": 0.3, "logging_steps": 5}
    (stock,) = on(1, tmp_path / "stock", env=STOCK, gradient_accumulation_steps=5, **settings)
    for rank in on(3, tmp_path / "ours", env={"PACELINE_GLOBAL_BATCH_SIZE": "15"}, **settings):
        assert rank.history[-1]["train_loss"] == pytest.approx(stock.history[-1]["train_loss"], 1e-5)


def test_final_train_loss_of_a_resumed_call_has_no_step_from_before_it(on, tmp_path):
    on(2, tmp_path / "each", logging_steps=1, save_steps=2)
    on(2, tmp_path / "third", logging_steps=3, save_steps=2)
    (want, _), got = (
        on(2, tmp_path / f"{name} again", str(tmp_path / name / "checkpoint-2"), logging_steps=steps)
        for name, steps in (("each", 1), ("third", 3))
    )
    assert [rank.history[-1]["train_loss"] for rank in got] == pytest.approx([want.history[-1]["train_loss"]] * 2, 1e-5)


@pytest.mark.parametrize("limit", [1, 2])
def test_best_model_and_limit_are_as_in_a_stock_trainer(on, tmp_path, limit):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": limit}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    stock = on(2, tmp_path / "stock", env=STOCK, **settings)[0]
    ours = on(2, tmp_path / "ours", **settings)[0]
    assert names(tmp_path / "ours") == names(tmp_path / "stock")
    assert ours.best == str(tmp_path / "ours/checkpoint-2") == stock.best.replace("/stock/", "/ours/")
    assert (
        json.loads((tmp_path / "ours/checkpoint-2/trainer_state.json").read_text())["best_model_checkpoint"]
        == ours.best
    )
    assert torch.equal(ours.weights, stock.weights)


def test_callbacks_and_uploads_see_a_finished_folder_with_that_steps_weights(reused_ranks, tmp_path):
    def work(is_users):
        trainer = trainers.build(tmp_path / str(is_users), save_steps=3)
        import transformers

        trainer.model.register_parameter("ballast", torch.nn.Parameter(torch.zeros(1 << 16)))
        weights, found = {}, []

        def check(folder, step):
            from safetensors.torch import load_file

            assert (Path(folder) / "paceline.json").exists()
            assert torch.equal(load_file(Path(folder) / "model.safetensors")["lm_head.weight"], weights[step])
            found.append(step)

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                weights[state.global_step] = model.lm_head.weight.detach().clone()

        class Own(Watch):
            def on_save(self, args, state, control, model, **_):
                folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
                check(folder, state.global_step)
                assert torch.equal(model.lm_head.weight, weights[state.global_step])
                (folder / "training_args.bin").unlink()
                (folder / "notes.txt").write_text("mine")

        trainer.add_callback(Own if is_users else Watch)
        trainer.args.push_to_hub = True
        trainer._push_from_checkpoint = lambda folder: check(folder, trainer.state.global_step)
        trainer.train()
        trainer.args.push_to_hub = False
        trainer.train(str(tmp_path / str(is_users) / "checkpoint-9"))
        return found

    assert reused_ranks.run(1, work, False) == [[3, 6, 9]]
    assert reused_ranks.run(1, work, True) == [[3, 3, 6, 6, 9, 9]]


def test_subclass_that_writes_after_the_save_finds_the_folder(on, tmp_path):
    def subclass(base):
        class Extra(base):
            def _save_checkpoint(self, model, trial):
                super()._save_checkpoint(model, trial)
                folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
                shutil.copy(folder / "optimizer.pt", folder / "copy.pt")

        return Extra

    on(1, tmp_path, subclass=subclass)
    assert (tmp_path / "checkpoint-9/copy.pt").exists()


def test_trainer_that_does_not_fit_is_left_as_it_is(reused_ranks, tmp_path):
    def subclass(base):
        class OwnSaves(base):
            def _save_checkpoint(self, model, trial):
                self.save_model()

        return OwnSaves

    def work():
        with pytest.warns(ConfigurationWarning, match=r"OwnSaves\._save_checkpoint does not call Trainer's"):
            assert trainers.run(tmp_path, subclass=subclass).step == 9
        with pytest.raises(ConfigurationError, match="cannot give this Trainer a global batch size"):
            trainers.run(tmp_path, subclass=subclass, env={"PACELINE_GLOBAL_BATCH_SIZE": "6"})

    reused_ranks.run(1, work)


def test_private_names_are_those_of_the_installed_transformers(reused_ranks, tmp_path):
    def work():
        from paceline.compat.trainer import private

        trainer = trainers.build(tmp_path, max_steps=1)
        assert private.misfit(trainer) is None
        trainer.train()
        source = inspect.getsource(private.base_class())
        for name in (*private.ATTRIBUTES, *private.METHODS, *private._WRITERS):
            assert hasattr(trainer, name) and (f"self.{name}" in source or name == "train"), name
        assert "global_step // num_update_steps_per_epoch" in source
        assert len(private.safetensors_writers()) > 1

    reused_ranks.run(1, work)


def test_inspect_shows_a_trainers_newest_checkpoint(on, tmp_path, capsys):
    on(2, tmp_path, save_steps=3, max_steps=6)
    assert main(["inspect", "--json", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (Path(report["path"]).name, report["updates"], report["processes"]) == ("checkpoint-6", 6, 2)
    assert (report["loaders"][0]["epoch"], report["loaders"][0]["samples"]) == (1, 24)
    saving.flip(tmp_path / "checkpoint-6/optimizer.pt")
    assert main(["inspect", str(tmp_path)]) == 1


SCRIPT = f"""
import sys
sys.path.insert(0, {str(Path(trainers.__file__).parent)!r})
import trainers

def subclass(base):
    class Forgetful(base):
        scale = 1.0

        def compute_loss(self, *args, **kwargs):
            self.scale *= 0.9 if "forgetful" in sys.argv else 1
            return super().compute_loss(*args, **kwargs) * self.scale

    return Forgetful

trainers.build("out", subclass=subclass, save_steps=4, max_steps=6, optim="sgd").train()
"""


@pytest.mark.parametrize(("kind", "verdict"), [("sound", "exact: "), ("forgetful", "not exact: ")])
def test_verify_judges_a_trainers_script_and_leaves_its_folder_alone(tmp_path, kind, verdict):
    done = launches.run("verify", launches.script(tmp_path, SCRIPT), kind, cwd=tmp_path, forking=True)
    assert done.stdout.splitlines()[-1].startswith(verdict), done.stdout + done.stderr
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}])
def test_trainer_on_a_gpu_resumes_from_a_signals_save(tmp_path, precision):
    def on_gpu(*args, **kwargs):
        return ranks.run(1, lambda: trainers.run(*args, use_cpu=False, full_determinism=True, **precision, **kwargs))[0]

    whole = on_gpu(tmp_path / "whole")
    assert on_gpu(tmp_path / "run", fault=(3, trainers.signal_last_rank)).code == 75
    assert_same(on_gpu(tmp_path / "run", True), whole)


def test_launchers_flags_give_a_plain_script_the_same_bits_on_any_number(tmp_path):
    script = """
import sys, torch, paceline
accelerator = paceline.Accelerator()
paceline.set_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
loader = torch.utils.data.DataLoader(torch.randn(25, 4), 2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
accelerator.print(accelerator.updates, [parameter.tolist() for parameter in model.parameters()])
"""
    flags = "launch", "--cpu", "--global_batch_size", 10, "--reproducible", "--num_processes"
    one, three = (launches.run(*flags, size, launches.script(tmp_path, script), forking=True) for size in (1, 3))
    assert one.stdout == three.stdout and one.stdout.startswith("3 "), three.stderr


def test_new_machine_resumes_from_the_bucket_with_the_best_checkpoint(on, minio, bucket, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    env = {"PACELINE_CHECKPOINT_URL": bucket, "AWS_ENDPOINT_URL": minio.endpoint}
    whole = on(2, tmp_path / "whole", **settings)[0]
    assert on(2, tmp_path / "run", fault=(5, trainers.signal_last_rank), env=env, **settings)[0].code == 75
    shutil.rmtree(tmp_path / "run")
    resumed = on(2, tmp_path / "run", True, env=env, **settings)[0]
    assert_same(resumed, whole)
    assert min(resumed.seen) >= 5 and not resumed.warnings
    assert {name.split("/")[0] for name in minio.names(bucket)} == {"_paceline_history", "checkpoint-2", "checkpoint-9"}
    named = on(2, tmp_path / "named", f"{bucket}/checkpoint-2", env={"AWS_ENDPOINT_URL": minio.endpoint}, **settings)
    assert_same(named[0], whole)


def test_new_machine_resumes_from_copies_in_a_folder(on, tmp_path):
    settings = {"save_steps": 2, "save_total_limit": 1}
    env = {"PACELINE_CHECKPOINT_URL": str(tmp_path / "copies")}
    whole = on(3, tmp_path / "whole", **settings)[0]
    assert on(3, tmp_path / "run", fault=(5, trainers.signal_last_rank), env=env, **settings)[0].code == 75
    shutil.rmtree(tmp_path / "run")
    resumed = on(3, tmp_path / "run", True, env=env, **settings)[0]
    assert_same(resumed, whole)
    assert min(resumed.seen) >= 5 and not resumed.warnings
    assert names(tmp_path / "copies") == [next((tmp_path / "whole").glob("check*")).name]


@pytest.mark.parametrize("loss", ["mean", "by the count", "own tokens"])
def test_resized_run_scales_any_loss_as_it_did(on, tmp_path, loss):
    def subclass(base):
        class Own(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return model(**inputs, num_items_in_batch=None if loss == "mean" else num_items_in_batch).loss

        return Own

    settings = {"dropout": 0.0, "save_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    settings |= {"average_tokens_across_devices": False} if loss == "own tokens" else {"subclass": subclass}
    whole = on(2, tmp_path, **settings)[0]
    resumed = on(3, tmp_path / "resumed", str(tmp_path / "checkpoint-2"), **settings)[0]
    torch.testing.assert_close(resumed.weights, whole.weights, atol=1e-5, rtol=1e-4)
    assert [entry["loss"] for entry in resumed.logs] == pytest.approx([entry["loss"] for entry in whole.logs], 1e-3)


def test_run_that_stopped_inside_an_epoch_goes_on_there(on, tmp_path):
    settings = {"save_strategy": "epoch", "lr_scheduler_type": "constant"}
    on(1, tmp_path, max_steps=3, **settings)
    assert_same(on(1, tmp_path, True, **settings)[0], on(1, tmp_path / "whole", **settings)[0])


def test_early_stopping_keeps_its_count_and_its_verdict(on, tmp_path):
    settings = {"kind": "impatient", "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 20}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    whole = on(1, tmp_path, **settings)[0]
    assert whole.step == 6
    for step in (4, 6):
        assert_same(on(1, tmp_path / str(step), str(tmp_path / f"checkpoint-{step}"), **settings)[0], whole)


@pytest.mark.parametrize("kind", ["rows", "stateful stream"])
def test_resume_from_an_epochs_last_update_logs_that_epoch_and_reads_none_of_it(on, tmp_path, kind):
    settings = {"kind": kind, "logging_strategy": "epoch", "save_steps": 8, "max_steps": 10}
    whole = on(1, tmp_path, **settings)[0]
    resumed = on(1, tmp_path / "resumed", str(tmp_path / "checkpoint-8"), **settings)[0]
    assert_same(resumed, whole)
    assert resumed.logs == whole.logs and (resumed.reads or 0) < 20


def test_restart_gives_each_of_several_trainers_only_its_own_checkpoints(tmp_path):
    def work(restarts):
        env = {"TORCHELASTIC_RESTART_COUNT": restarts, "PACELINE_LAUNCHED_AT": "0"}
        rates = [0.01] if restarts == "0" else [0.01, 0.02]
        return [min(trainers.run(tmp_path, env=env, learning_rate=rate).seen, default=None) for rate in rates]

    ranks.run(1, work, "0")
    assert ranks.run(1, work, "1") == [[None, 0]]
