"""`Trainer` under `--save_on_failure`. The oracle is the launch in which nothing fails."""

import json

import launches
import pytest

JOB = """
import json, os, signal, sys, trainers
settings, faults = map(json.loads, sys.argv[2:])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
trainer = trainers.build(sys.argv[1], **settings)
import transformers

class Faults(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        trainer.accelerator.print("began", state.global_step)

    def on_pre_optimizer_step(self, args, state, control, **_):
        if faults[attempt:][:1] == [[state.global_step + 1, args.process_index, "raise"]]:
            raise KeyError("planted")

    def on_step_begin(self, args, state, control, **_):
        trainer.accelerator.wait_for_everyone()
        if faults[attempt:][:1] == [[state.global_step + 1, args.process_index, "kill"]]:
            os.kill(os.getpid(), signal.SIGKILL)

trainer.add_callback(Faults())
trainer.train()
weights = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in trainer.model.parameters()]
logs = [entry for entry in trainer.state.log_history if "loss" in entry]
trainer.accelerator.print("ended", json.dumps([[weight.tolist() for weight in weights], logs]))
"""
HYBRID = ["--use_fsdp", "--parallelism_config_dp_replicate_size=2", "--parallelism_config_dp_shard_size=2"]


def launch(folder, size, faults, flags, **settings):
    folder.mkdir()
    options = (
        f"--num_processes={size}",
        f"--max_restarts={len(faults)}",
        "--standby_imports=first",
        *flags,
    )
    (folder / "first.py").write_text("import paceline.compat\npaceline.compat.activate()\nimport transformers.trainer")
    job = launches.script(folder, JOB)
    done = launches.run("launch", *options, job, folder / "run", json.dumps(settings), json.dumps(faults), forking=True)
    assert done.returncode == 0, done.stderr
    lines = [line.split(maxsplit=1) for line in done.stdout.splitlines() if line.startswith(("began", "ended"))]
    return [int(value) for word, value in lines if word == "began"], json.loads(lines[-1][1])


@pytest.mark.parametrize(("size", "flags"), [(3, []), (4, HYBRID)], ids=["DDP", "hybrid"])
def test_trainer_goes_on_from_its_last_step(tmp_path, size, flags):
    faults = [[3, 1, "kill"], [5, 0, "kill"], [8, 1, "raise"]]
    began, ended = launch(tmp_path / "a", size, faults, ["--save_on_failure", *flags], save_steps=4)
    assert began == [0, 2, 4, 7]
    assert ended == launch(tmp_path / "b", size, [], flags, save_steps=4)[1]
    left = {path.name for path in (tmp_path / "a" / "run").iterdir()}
    left.discard("checkpoint-4")  # The second kill may cut that one short.
    assert left == {"_paceline_history", "checkpoint-8", "checkpoint-9"}
