"""What a checkpoint holds, and what happens when it is damaged or does not fit."""

import collections
import datetime
import json
import os
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import ranks
import safetensors.torch
import torch
import zoo
from loops import Job, digest
from torch import nn
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    CheckpointError,
    ConfigurationError,
    DamagedCheckpointError,
    PacelineWarning,
    ProjectConfiguration,
    ResumeError,
)
from paceline.storage import tensor_files as parts
from paceline.storage.manifest import VERSION, Manifest


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def holding(state, **settings):
    accelerator, holder = Accelerator(**settings), Holder(state)
    accelerator.register_for_checkpointing(holder)
    return accelerator, holder


def numbered(folder, limit=None, **options):
    return {
        "project_config": ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=limit, **options)
    }


def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("blocking", [True, False])
def test_state_of_every_plain_kind_comes_back_as_it_was(tmp_path, blocking):
    base = torch.arange(24.0).view(1, 2, 3, 4)
    state = {
        "numbers": [None, True, 2**80, float("inf"), -0.0, 1 + 2j, "é\ud800", b"\x00\xff"],
        (1, "key"): ({3}, frozenset("a"), range(2, 9, 3), collections.deque([1], 4), torch.Size([2])),
        "maps": [collections.OrderedDict(b=1, a=2), collections.Counter({5: 2}), collections.defaultdict(list, a=[1])],
        "numpy": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(1.5), np.array(["ab"]), np.zeros((0, 2))],
        "tensors": [
            base[0, 1],
            base[..., ::2],
            base.bfloat16(),
            torch.tensor(True),
            torch.ones(2, dtype=torch.cdouble),
        ],
        "more": [torch.eye(2).to_sparse(), nn.Parameter(torch.ones(1)), torch.empty(0, 3), torch.ones(1).expand(3)],
        "things": [
            Path("a/b"),
            torch.float16,
            torch.device("cpu"),
            datetime.timedelta(1, 2),
            datetime.datetime(2020, 1, 2),
        ],
        "__structure__": base.contiguous(memory_format=torch.channels_last),
    }
    accelerator, holder = holding(state)
    accelerator.save_state(tmp_path, blocking=blocking)
    holder.state = None
    accelerator.load_state(tmp_path)
    assert repr(holder.state) == repr(state)
    assert holder.state["__structure__"].is_contiguous(memory_format=torch.channels_last)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_state_that_needs_pickle_is_reported_at_the_save_and_loads_only_on_request(tmp_path):
    accelerator, _ = holding({"trap": Trap(tmp_path / "ran")}, project_dir=tmp_path)
    with pytest.warns(PacelineWarning, match=r"0\.Holder/trap is a test_checkpoint\.Trap.*weights_only=False"):
        accelerator.save_state(tmp_path / "saved")
    for load in (accelerator.resume, lambda **options: accelerator.load_state(tmp_path / "saved", **options)):
        with pytest.raises(CheckpointError, match="runs code from the checkpoint"):
            load()
        assert not (tmp_path / "ran").exists()
        load(weights_only=False)
        (tmp_path / "ran").unlink()


def test_state_that_cannot_be_saved_fails_on_every_rank_and_the_next_save_works(tmp_path):
    def work():
        accelerator, holder = holding(1)
        accelerator.save_state(tmp_path)
        holder.state = {"lock": threading.Lock()} if accelerator.process_index == 1 else 2
        with pytest.raises(CheckpointError, match=r"lock is a _thread\.lock"):
            accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path)
        holder.state += accelerator.process_index
        accelerator.save_state(tmp_path)
        holder.state = None
        accelerator.load_state(tmp_path)
        return holder.state

    assert ranks.run(3, work) == [1, 2, 3]


@pytest.mark.parametrize("safe", [True, False])
def test_other_tools_read_the_weights_and_ties_stay(tmp_path, safe):
    accelerator, other = Accelerator(mixed_precision="bf16"), tied()
    model = accelerator.prepare(tied())
    want = model[0].weight.clone()
    accelerator.save_state(tmp_path, safe_serialization=safe)
    if safe:
        safetensors.torch.load_model(other, tmp_path / "model.safetensors")
        assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "paceline.json").stat().st_mode
    else:
        other.load_state_dict(torch.load(tmp_path / "pytorch_model.bin"))
    nn.init.zeros_(model[0].weight)
    accelerator.load_state(tmp_path)
    assert torch.equal(other[1].weight, want) and torch.equal(model[1].weight, want)
    assert model[0].weight is model[1].weight


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_damage_to_any_file_is_named_and_resume_falls_back(tmp_path, damage, size):
    def work():
        job = Job(**numbered(tmp_path / "whole"))
        job.accelerator.register_for_checkpointing(Holder(job.accelerator.process_index))
        saved = []
        for epochs in (1, 2):
            job.fit(epochs)
            job.accelerator.save_state()
            saved.append(digest(job.model))
        names = sorted(os.listdir(tmp_path / "whole/checkpoints/checkpoint_1"))
        for name in names:
            newest = tmp_path / name / "checkpoints/checkpoint_1"
            if job.accelerator.is_main_process:
                shutil.copytree(tmp_path / "whole", tmp_path / name)
                damage(newest / name)
            job = Job(seed=1, project_dir=tmp_path / name)
            job.accelerator.register_for_checkpointing(Holder())
            before = digest(job.model), torch.get_rng_state().tolist()
            with pytest.raises(DamagedCheckpointError, match=f"checkpoint_1/{name} is"):
                job.accelerator.load_state(newest)
            assert (digest(job.model), torch.get_rng_state().tolist()) == before
            with pytest.warns(PacelineWarning, match=f"checkpoint_1/{name} is.*older checkpoint"):
                assert job.accelerator.resume().endswith("checkpoint_0")
            assert digest(job.model) == saved[0]
        return len(names)

    assert ranks.run(size, work) == [{1: 7, 2: 9}[size]] * size  # The two ranks' buffers are equal, and share a file.


def test_every_changed_byte_of_the_manifest_is_noticed(tmp_path):
    Accelerator().save_state(tmp_path)
    path = tmp_path / "paceline.json"
    original = path.read_bytes()
    for at in range(len(original)):
        path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
        with pytest.raises(CheckpointError, match=r"paceline\.json"):
            Manifest.read(path)


def test_resume_starts_afresh_only_where_there_is_no_checkpoint(tmp_path):
    accelerator = Accelerator(project_dir=tmp_path / "run")
    assert accelerator.resume() is None
    saved = Path(accelerator.checkpoint())
    accelerator.end_training()
    flip(saved / "state.safetensors")
    with pytest.raises(DamagedCheckpointError, match=r"No checkpoint under .* is whole"):
        accelerator.resume()


def test_newer_format_is_refused_by_name_and_not_passed_over(tmp_path):
    accelerator = Accelerator(**numbered(tmp_path))
    path = Path([accelerator.save_state() for _ in range(2)][1], "paceline.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": VERSION + 1}))
    with pytest.raises(CheckpointError, match=f"newer format version {VERSION + 1}"):
        accelerator.resume()


@pytest.mark.parametrize("how", ["parent", "absolute", "link", "linked file"])
def test_manifest_cannot_point_outside_its_directory(tmp_path, how):
    accelerator = Accelerator(**numbered(tmp_path, 1))
    saved, outside = Path(accelerator.save_state()), tmp_path / "checkpoints" / "mine"
    manifest = Manifest.read(saved / "paceline.json")
    shutil.copy2(saved / "state.safetensors", outside)
    (saved / "link").symlink_to(outside.parent)
    (saved / "mine").symlink_to(outside)
    name = {"parent": "../mine", "absolute": str(outside), "link": "link/mine", "linked file": "mine"}[how]
    (saved / "paceline.json").write_text(
        Manifest({**manifest.files, name: manifest.files["state.safetensors"]}, manifest.info).text()
    )
    with pytest.raises(DamagedCheckpointError, match="outside"):
        accelerator.load_state(saved)
    accelerator.save_state()
    assert outside.exists()


def test_rotation_keeps_the_newest_continues_numbers_and_spares_users_files(tmp_path):
    for _ in range(2):
        accelerator = Accelerator(**numbered(tmp_path, 2))
        accelerator.resume()
        for _ in range(6):
            saved = Path(accelerator.save_state())
            if saved.name == "checkpoint_3":
                (saved / "notes.txt").write_text("mine")
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_10", "checkpoint_11", "checkpoint_3"]
    assert os.listdir(tmp_path / "checkpoints/checkpoint_3") == ["notes.txt"]
    assert (accelerator.resume(), accelerator.save_iteration) == (str(saved), 12)


def test_checkpoint_rotates_only_its_own(tmp_path):
    job = Job(**numbered(tmp_path))
    job.accelerator.save_state()
    job.fit(1, lambda: job.accelerator.checkpoint(every=3, keep=1))
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_0", "checkpoint_3"]


def test_saving_into_the_users_folder_deletes_only_what_paceline_wrote(tmp_path):
    mine = {"notes.txt": "a", "model.safetensors": "b", "model_7.safetensors": "c"}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    accelerator = Accelerator()
    accelerator.prepare(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.warns(PacelineWarning, match=r"now model\.safetensors\.replaced-1"):
        accelerator.save_state(tmp_path)
    (tmp_path / "model_2.safetensors").write_text("d")
    accelerator = Accelerator()
    accelerator.prepare(nn.Linear(1, 1))
    accelerator.save_state(tmp_path)
    kept = ["notes.txt", "model.safetensors.replaced-1", "model_7.safetensors", "model_2.safetensors"]
    assert [(tmp_path / name).read_text() for name in kept] == list("abcd")
    assert not (tmp_path / "model_1.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: [nn.Linear(2, 3)], r"shape \(2, 2\), but has \(3, 2\)"),
        (lambda model: [nn.Linear(2, 2, bias=False)], "has bias besides"),
        (lambda model: [model, nn.Linear(2, 2)], "1 models, but this run has 2"),
        (lambda model: [model, torch.optim.SGD(model.parameters())], "saved as Adam, but is SGD"),
        (lambda model: [model, torch.optim.Adam([model.weight])], r"groups of \[2\] parameters, but has \[1\]"),
    ],
)
def test_objects_that_do_not_fit_are_refused_before_any_changes(tmp_path, change, message):
    saving, loading, model = Accelerator(), Accelerator(), nn.Linear(2, 2)
    saving.prepare(model, torch.optim.Adam(model.parameters()))
    saving.save_state(tmp_path)
    objects = change(nn.Linear(2, 2))
    loading.prepare(*objects)
    before = digest(objects[0])
    with pytest.raises(ResumeError, match=message):
        loading.load_state(tmp_path)
    assert digest(objects[0]) == before


def test_evaluation_script_loads_the_model_alone_but_resume_wants_everything(tmp_path):
    job = Job()
    job.accelerator.save_state(tmp_path)
    accelerator = Accelerator(project_dir=tmp_path)
    model = accelerator.prepare(Job(seed=1).model)
    with pytest.raises(ResumeError, match="1 optimizers, but this run has 0"):
        accelerator.resume()
    accelerator.load_state(tmp_path)
    assert digest(model) == digest(job.model)
    with pytest.warns(PacelineWarning, match="prepared after load_state"):
        accelerator.prepare(torch.optim.SGD(model.parameters()))


def test_loader_that_is_prepared_after_resume_gets_its_position(tmp_path):
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(range(5)))
    list(zip(range(2), loader, strict=False))
    accelerator.save_state(tmp_path)
    accelerator = Accelerator(project_dir=tmp_path)
    accelerator.resume()
    assert zoo.ids(accelerator.prepare(DataLoader(range(5)))) == [2, 3, 4]


def test_hooks_take_over_a_model_and_their_files_are_part_of_the_checkpoint(tmp_path):
    def save(models, weights, folder):
        Path(folder, "adapter").mkdir()
        torch.save(weights.pop(), Path(folder, "adapter", "weights.pt"))

    def load(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "adapter", "weights.pt")))

    def build():
        accelerator = Accelerator()
        models = accelerator.prepare(nn.Linear(2, 2), nn.Linear(3, 3))
        accelerator.register_load_state_pre_hook(load)
        return accelerator, models, accelerator.register_save_state_pre_hook(save)

    (accelerator, saved, handle), (other, loaded, _) = build(), build()
    accelerator.save_state(tmp_path)
    other.load_state(tmp_path)
    assert list(map(digest, loaded)) == list(map(digest, saved))
    flip(tmp_path / "adapter" / "weights.pt")
    with pytest.raises(DamagedCheckpointError, match=r"adapter/weights\.pt is changed"):
        other.load_state(tmp_path)
    handle.remove()
    accelerator.save_state(tmp_path / "plain")
    assert (tmp_path / "plain" / "model_1.safetensors").exists()


def test_save_on_the_main_process_alone_does_not_hang_and_says_what_it_lacks(tmp_path):
    def work():
        job = Job()
        accelerator = job.accelerator
        job.fit(1)
        if accelerator.is_main_process:
            with pytest.warns(PacelineWarning, match="only the main process's state"):
                accelerator.save_state(tmp_path / "alone")
        accelerator.wait_for_everyone()
        accelerator.save_state(tmp_path / "all")
        other = Job(seed=1)
        other.accelerator.load_state(tmp_path / "all")
        with pytest.warns(PacelineWarning, match="lacks their random generators"):
            other.accelerator.load_state(tmp_path / "alone")
        return torch.equal(job.model.module[0].weight, other.model.module[0].weight)

    assert ranks.run(3, work, env={"PACELINE_SAVE_WAIT": 2}) == [True] * 3


def test_rank_that_comes_too_late_is_told(tmp_path):
    def work():
        accelerator = Accelerator()
        with accelerator.main_process_first(), pytest.warns(PacelineWarning, match="only the main process's state"):
            accelerator.save_state(tmp_path)

    ranks.run(2, work, env={"PACELINE_SAVE_WAIT": 0})


@pytest.mark.parametrize("shared", [False, True])
def test_save_on_each_node_gives_every_machine_a_whole_checkpoint(tmp_path, shared):
    def work():
        folder = tmp_path / str(0 if shared else int(os.environ["RANK"]) // 2)

        def build(seed):
            job = Job(seed, **numbered(folder, 2, save_on_each_node=True))
            job.accelerator.register_for_checkpointing(
                Holder(torch.rand(1 << 21))
            )  # More than the store takes at once.
            return job

        job = build(0)
        for epochs in (1, 2, 3):
            job.fit(epochs)
            job.accelerator.save_state()
        want = job.fit(4)
        if job.accelerator.is_last_process:
            flip(folder / "checkpoints/checkpoint_2/model.safetensors")
        resumed = build(1)
        with pytest.warns(PacelineWarning, match="older checkpoint"):
            path = resumed.accelerator.resume()
        return Path(path).name, resumed.fit(4) == want, sorted(os.listdir(folder / "checkpoints"))

    assert ranks.run(3, work, per_machine=2) == [("checkpoint_1", True, ["checkpoint_1", "checkpoint_2"])] * 3


def test_background_save_returns_early_holds_that_moment_and_reuses_its_buffers(tmp_path, monkeypatch):
    go, write, addresses = threading.Event(), parts.write_tensors, []

    def held_up(tensors, path):
        go.wait(30)
        addresses.extend(it.data_ptr() for it in tensors.values() if path.name == "model.safetensors")
        write(tensors, path)

    monkeypatch.setattr(parts, "write_tensors", held_up)
    accelerator = Accelerator()
    model = accelerator.prepare(nn.Linear(2, 2, bias=False))
    for value in (1.0, 2.0):
        go.clear()
        nn.init.constant_(model.weight, value)
        accelerator.save_state(tmp_path / str(value), blocking=False)
        nn.init.zeros_(model.weight)
        assert not (tmp_path / str(value) / "paceline.json").exists()
        go.set()
        accelerator.load_state(tmp_path / str(value))
        assert model.weight.eq(value).all()
    assert addresses[0] == addresses[1] != model.weight.data_ptr()


@pytest.mark.parametrize("call", ["wait_for_checkpoint", "end_training", "save_state", "checkpoint"])
def test_error_in_the_background_is_raised_on_every_rank(tmp_path, call):
    (tmp_path / "file").touch()

    def work():
        import time

        accelerator = Accelerator(project_dir=tmp_path)
        accelerator.save_state(tmp_path / "file" / "below", blocking=False)
        arguments = {"save_state": [tmp_path / "fine"], "checkpoint": [1000]}.get(call, [])
        with pytest.raises(CheckpointError, match=r"background failed.*Not a directory"):
            for _ in range(500 if call == "checkpoint" else 1):
                getattr(accelerator, call)(*arguments)
                time.sleep(0.01)
        return accelerator.save_state(tmp_path / "fine")

    assert ranks.run(3, work) == [str(tmp_path / "fine")] * 3


def test_checkpoint_counts_updates_once_each_and_never_inside_a_window(tmp_path):
    for every, want in [(None, [0, 1, 2, 3, 4]), (2, [2, 4])]:
        job, saved = Job(gradient_accumulation_steps=3, project_dir=tmp_path), []

        def pause(accelerator=job.accelerator, every=every, saved=saved):
            for _ in range(2):
                if accelerator.checkpoint(every):
                    saved.append((accelerator.updates, accelerator.step))

        job.fit(1, pause)
        assert saved == [(update, 0) for update in want]
    assert len(os.listdir(tmp_path / "checkpoints")) == 2


def test_checkpoint_by_time_follows_the_main_processs_clock(tmp_path):
    def work():
        from paceline.checkpoint import schedule as saver

        class Clock:
            @staticmethod
            def monotonic():
                return 60 * job.accelerator.updates * (job.accelerator.process_index + 1) if job else 0

        job, saver.time, saved = None, Clock, []
        job = Job(project_dir=tmp_path)
        accelerator = job.accelerator
        job.fit(2, lambda: accelerator.checkpoint(datetime.timedelta(minutes=3)) and saved.append(accelerator.updates))
        return saved

    assert ranks.run(2, work) == [[4, 8]] * 2


@pytest.mark.parametrize("safe", [True, False])
def test_save_model_writes_shards_that_transformers_loads(tmp_path, safe):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(tmp_path)
    for size, files in [("1GB", 1), ("10KB", 5), (20_000, 3), ("1 GiB", 1)]:
        model = GPT2LMHeadModel(config)
        Accelerator().save_model(model, tmp_path, size, safe_serialization=safe)
        assert digest(GPT2LMHeadModel.from_pretrained(tmp_path)) == digest(model)
        found = len(list(tmp_path.glob("[mp]*")))
        assert found == 1 if files == 1 else found >= files
    with pytest.raises(ConfigurationError, match="max_shard_size='big'"):
        Accelerator().save_model(model, tmp_path, "big")


def test_save_writes_once_and_get_state_dict_has_the_plain_names(tmp_path):
    def work():
        accelerator = Accelerator()
        model = accelerator.prepare(nn.Linear(1, 1))
        accelerator.save(accelerator.process_index, tmp_path / "rank.pt")
        accelerator.save(accelerator.get_state_dict(model), tmp_path / "weights", safe_serialization=True)
        return list(accelerator.get_state_dict(model, unwrap=False))

    assert ranks.run(2, work)[0] == ["module.weight", "module.bias"]
    assert (torch.load(tmp_path / "rank.pt"), sorted(os.listdir(tmp_path))) == (0, ["rank.pt", "weights"])
    assert sorted(safetensors.torch.load_file(tmp_path / "weights")) == ["bias", "weight"]


@pytest.mark.parametrize("safe", [True, False])
def test_directory_that_accelerate_wrote_loads_and_says_what_it_lacks(tmp_path, safe):
    def script(library):
        accelerator, model, holder = library.Accelerator(), tied(), Holder({"count": np.int64(0)})
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        accelerator.register_for_checkpointing(holder)

        def train():
            for _ in range(3):
                accelerator.backward(model(torch.randint(7, (4,))).square().mean() * zoo.noise())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                holder.state["count"] += 1
            return digest(model), holder.state["count"]

        return accelerator, train

    def peer():
        import accelerate

        warnings.simplefilter("ignore")
        accelerator, train = script(accelerate)
        train()
        accelerator.save_state(tmp_path, safe_serialization=safe)
        return train()

    import paceline

    (want,), (accelerator, train) = ranks.run(1, peer), script(paceline)
    with pytest.warns(PacelineWarning, match="written by Accelerate.*no checksums"):
        accelerator.load_state(tmp_path)
    assert train() == want
    with pytest.raises(ResumeError, match="written by Accelerate"):
        Accelerator(project_dir=tmp_path).resume()


@pytest.mark.parametrize("blocking", [True, False])
def test_save_by_the_main_process_is_not_taken_for_the_next_one_of_all(tmp_path, blocking):
    def work():
        warnings.filterwarnings("ignore", "The checkpoint holds only the main")
        accelerator = Accelerator(project_dir=tmp_path)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "last/state")
        accelerator.wait_for_everyone()
        accelerator.save_state(tmp_path / "last/state")
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "best/state", blocking=blocking)
        saved = accelerator.checkpoint()
        accelerator.end_training()
        paths = tmp_path / "best/state", tmp_path / "last/state", Path(saved)
        return [None in Manifest.read(path / "paceline.json").info["parts"]["process"] for path in paths]

    assert ranks.run(2, work, env={"PACELINE_SAVE_WAIT": 2}) == [[True, False, False]] * 2


def test_resume_prefers_numbered_checkpoints_and_notices_others(tmp_path):
    accelerator = Accelerator(project_dir=tmp_path)
    accelerator.save_state(tmp_path / "saves" / "step_1")
    with pytest.warns(PacelineWarning, match="starts afresh.*saves/step_1"):
        assert accelerator.resume() is None
    saved = accelerator.checkpoint()
    accelerator.save_state(tmp_path / "averaged")
    accelerator.end_training()
    assert accelerator.resume() == saved
    for name in ("paceline.json", "state.safetensors"):
        Path(saved, name).unlink()
    with pytest.warns(PacelineWarning, match=r"paceline\.json is missing"):
        assert accelerator.resume() == str(tmp_path / "averaged")


def test_weights_that_were_moved_into_place_are_not_taken_for_pacelines(tmp_path):
    accelerator, model = Accelerator(), nn.Linear(2, 2)
    accelerator.save(nn.Linear(2, 2).state_dict(), tmp_path / "best", safe_serialization=True)
    best = (tmp_path / "best").read_bytes()
    accelerator.save_model(model, tmp_path)
    (tmp_path / "best").replace(tmp_path / "model.safetensors")
    with pytest.warns(PacelineWarning, match="replaced-1"):
        accelerator.save_model(model, tmp_path)
    assert (tmp_path / "model.safetensors.replaced-1").read_bytes() == best


def test_save_model_into_a_checkpoints_folder_leaves_it_loadable(tmp_path):
    job = Job(project_dir=tmp_path)
    job.accelerator.save_state(tmp_path)
    want = digest(job.model)
    job.fit(1)
    with pytest.warns(PacelineWarning, match="replaced-1"):
        job.accelerator.save_model(job.model, tmp_path)
    job.accelerator.resume()
    assert digest(job.model) == want


def test_hook_that_writes_beside_its_folder_is_told_and_loses_nothing(tmp_path):
    accelerator = Accelerator()
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: Path(f"{folder}-ema").write_text("mine"))
    with pytest.warns(PacelineWarning, match="beside its output_dir"):
        accelerator.save_state(tmp_path)
    assert [path.read_text() for path in tmp_path.glob("*-ema")] == ["mine"]


def test_objects_in_another_order_or_of_another_kind_are_refused(tmp_path):
    class Other(Holder):
        pass

    def build(kinds, schedule):
        accelerator, optimizer = Accelerator(), torch.optim.SGD(nn.Linear(1, 1).parameters())
        accelerator.prepare(optimizer, schedule(optimizer, 5))
        accelerator.register_for_checkpointing(*(kind() for kind in kinds))
        return accelerator

    schedules = torch.optim.lr_scheduler
    build([Holder, Other], schedules.StepLR).save_state(tmp_path)
    with pytest.raises(ResumeError, match="same order"):
        build([Other, Holder], schedules.StepLR).load_state(tmp_path)
    with pytest.raises(ResumeError, match="saved as StepLR, but is CosineAnnealingLR"):
        build([Holder, Other], schedules.CosineAnnealingLR).load_state(tmp_path)
