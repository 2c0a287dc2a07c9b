"""`import accelerate`. The real one is the oracle, so whatever activates Paceline's runs in another process."""

import importlib
import importlib.metadata
import inspect
import itertools
import os
import pickle
import pkgutil
import subprocess
import sys
from enum import Enum

import pytest
import ranks
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import paceline
from paceline import ConfigurationError, UnsupportedError, compat
from paceline.compat import loaders, operations, samplers, state
from paceline.compat.accelerator import AcceleratedOptimizer, AcceleratedScheduler, Accelerator

# What transformers, peft, trl, diffusers, sentence-transformers and lm_eval import.
NAMES = {
    "": "Accelerator PartialState dispatch_model infer_auto_device_map init_empty_weights skip_first_batches "
    "FullyShardedDataParallelPlugin InitProcessGroupKwargs find_executable_batch_size ParallelismConfig cpu_offload "
    "cpu_offload_with_hook big_modeling.check_device_map",
    "state": "AcceleratorState._reset_state PartialState._shared_state PartialState.default_device GradientState",
    "parallelism_config": "ParallelismConfig",
    "hooks": "AlignDevicesHook add_hook_to_module remove_hook_from_module remove_hook_from_submodules "
    "CpuOffload ModelHook",
    "logging": "get_logger",
    "utils": "DeepSpeedSchedulerWrapper load_fsdp_model load_fsdp_optimizer save_fsdp_model save_fsdp_optimizer "
    "release_memory reduce infer_auto_device_map get_balanced_memory offload_state_dict broadcast_object_list gather "
    "gather_object align_module_device is_peft_model is_wandb_available set_seed tqdm DistributedType.DEEPSPEED "
    "compute_module_sizes get_max_memory load_offloaded_weights offload_weight save_offload_index send_to_device "
    "set_module_tensor_to_device CustomDtype.INT2 named_module_tensors is_mlu_available is_npu_available "
    "is_xpu_available extract_model_from_parallel TorchDynamoPlugin DeepSpeedPlugin DummyOptim DummyScheduler "
    "FullyShardedDataParallelPlugin.set_auto_wrap_policy",
    "utils.memory": "clear_device_cache should_reduce_batch_size release_memory",
    "utils.imports": "is_bf16_available is_fp8_available",
    "utils.modeling": "convert_file_size_to_int clean_device_map get_max_layer_size",
    "utils.fsdp_utils": "get_parameters_from_modules",
    "utils.constants": "FSDP_AUTO_WRAP_POLICY FSDP_SHARDING_STRATEGY",
    "utils.dataclasses": "get_module_class_from_name",
    "utils.deepspeed": "HfDeepSpeedConfig",
    "commands.launch": "launch_command launch_command_parser",
    "commands.config": "default_config_file load_config_from_file",
}


def is_compared(name, value):
    defined = inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, BaseException | Enum))
    return defined and name[0] != "_" and value.__module__.startswith(("accelerate", "paceline"))


def surface(modules=None):
    """Each function's and class's leading parameters, and each constant, in these modules or in all."""
    import accelerate

    modules = modules or ["accelerate", *(it.name for it in pkgutil.walk_packages(accelerate.__path__, "accelerate."))]
    found = {}
    for module in modules:
        for name, value in vars(importlib.import_module(module)).items():
            if module.endswith("constants") and name.isupper():
                found[module, name] = value
            elif is_compared(name, value):
                given = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values()
                found[module, name] = [it.name for it in given if it.kind is it.POSITIONAL_OR_KEYWORD]
    return modules, found


def test_every_name_that_clients_import_is_there_with_accelerates_signature():
    def work():
        compat.activate()
        for module, names in NAMES.items():
            for name in names.split():
                operations.recursive_getattr(importlib.import_module(f"accelerate.{module}".rstrip(".")), name)
        from accelerate import __version__, utils

        for refused in (utils.DeepSpeedEngineWrapper, utils.MegatronLMPlugin, utils.TERecipeKwargs):
            with pytest.raises(UnsupportedError, match=r"not implement (DeepSpeedEngine|Megatron|TERecipe)"):
                refused()
        metadata = importlib.metadata.metadata("accelerate")
        assert __version__ == metadata["Version"] == "1.16.0+paceline" and "Paceline" in metadata["Summary"]
        assert "huggingface" in metadata["Home-page"]
        return surface()

    modules, ours = ranks.run(1, work)[0]
    modules.remove("accelerate.utils.rich")  # The peer's needs that package.
    theirs = surface(modules)[1]
    shared = {key: theirs[key] for key, value in ours.items() if key in theirs and value not in ([], ["self"])}
    assert len(shared) > 200
    leading = {key: ours[key] if key[1].isupper() else ours[key][: len(want)] for key, want in shared.items()}
    assert leading == shared


def test_real_accelerate_is_left_alone_and_cannot_be_replaced_late():
    import accelerate

    assert accelerate.__version__ == importlib.metadata.version("accelerate") == "1.16.0"
    with pytest.raises(ConfigurationError, match="already imported"):
        compat.activate()


def test_command_reaches_the_ranks_of_accelerate_launch_and_their_spawned_children(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import importlib.metadata, multiprocessing, os, sys\n"
        "def show(): os.write(1, f'{importlib.metadata.version(\"accelerate\")} {sys.argv[1:]}\\n'.encode())\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=show).start()\n"
    )
    done = ranks.paceline(
        "compat", "--", "accelerate", "launch", "--no_config", "--num_processes", 2, script, "$HOME; *"
    )
    assert done.stdout.splitlines() == ["1.16.0+paceline ['$HOME; *']"] * 2, done.stderr
    assert ranks.paceline("compat", "--", "sh", "-c", "exit 7").returncode == 7
    assert "paceline compat -- python train.py" in ranks.paceline("compat", "--", "train.py").stderr
    path = ranks.paceline("compat", "--path").stdout.strip()
    code = "import importlib.util; print(importlib.util.find_spec('accelerate').origin)"
    found = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path}, text=True)
    assert found.startswith(path)


class Numbers(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))

    def __len__(self):
        return self.length


def test_samplers_and_shards_equal_accelerates():
    from accelerate import data_loader as peer

    for length, size, processes, drop, split, even in itertools.product(
        range(14), (2, 3, 6), (1, 2, 3), *[(False, True)] * 3
    ):
        for rank in range(processes if not split or size % processes == 0 else 0):
            batches = BatchSampler(range(length), size, drop)
            ours, theirs = (it.BatchSamplerShard(batches, processes, rank, split, even) for it in (samplers, peer))
            assert (list(ours), len(ours)) == (list(theirs), len(theirs)), (
                length,
                size,
                processes,
                drop,
                split,
                even,
                rank,
            )
            ours, theirs = (
                it.IterableDatasetShard(Numbers(length), size, drop, processes, rank, split) for it in (samplers, peer)
            )
            assert list(ours) == list(theirs) and len(ours) == len(list(theirs))
    uneven = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10]]
    for rank, even in itertools.product(range(2), (False, True)):
        ours, theirs = (it.BatchSamplerShard(uneven, 2, rank, even_batches=even) for it in (samplers, peer))
        assert list(ours) == list(theirs)
    ours, theirs = (it.SeedableRandomSampler(range(9), data_seed=3) for it in (samplers, peer))
    assert [list(ours), list(ours)] == [list(theirs), list(theirs)]
    assert list(samplers.SkipBatchSampler(uneven, 3)) == uneven[3:]
    for dataset, split in itertools.product((range(11), Numbers(11)), (False, True)):
        options = {"num_processes": 2, "process_index": 1, "split_batches": split}
        ours, theirs = (it.prepare_data_loader(DataLoader(dataset, 4), **options) for it in (loaders, peer))
        assert operations.listify(list(ours)) == operations.listify(list(theirs))
        assert ours.total_batch_size == (4 if split else 8)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("kind", [loaders.DataLoaderShard, loaders.DataLoaderDispatcher, loaders.SkipDataLoader])
def test_loader_classes_are_what_they_say_and_resume_and_pickle(kind, stateful):
    def build():
        return kind(range(10), batch_size=2, skip_batches=1, use_stateful_dataloader=stateful)

    loader, other = build(), build()
    seen = [(batch.tolist(), loader.end_of_dataloader, state.GradientState().end_of_dataloader) for batch in loader]
    assert seen == [([at, at + 1], at == 8, at == 8) for at in (2, 4, 6, 8)] and len(loader) == 4
    batches = iter(loader)
    next(batches), next(batches)
    other.load_state_dict(loader.state_dict())
    for copy in (pickle.loads(pickle.dumps(loader)), other):
        assert operations.listify(list(copy)) == [[6, 7], [8, 9]]
        assert (
            isinstance(copy, kind) and isinstance(copy, DataLoader) and isinstance(copy, StatefulDataLoader) == stateful
        )
        assert isinstance(copy, loaders.DataLoaderShard) == (kind is loaders.DataLoaderShard)


def test_hand_built_loaders_on_three_ranks_count_each_sample_once():
    def work():
        accelerator = Accelerator()
        shard = samplers.BatchSamplerShard(BatchSampler(range(11), 2, False), 3, accelerator.process_index)
        built = [
            loaders.DataLoaderShard(range(11), batch_sampler=shard),
            loaders.DataLoaderDispatcher(Numbers(11), batch_size=2),
            loaders.prepare_data_loader(DataLoader(range(11), 2)),
            loaders.DataLoaderShard(range(accelerator.process_index, 12, 3)),
        ]
        assert list(accelerator.prepare(DataLoader(range(11), 2)).batch_sampler) == list(shard)
        accelerator.gradient_accumulation_steps, seen = 3, []
        for _ in built[3]:
            with accelerator.accumulate():
                seen.append((accelerator.sync_gradients, accelerator.gradient_state.end_of_dataloader))
        assert seen == [(False, False), (False, False), (True, False), (True, True)]
        undivided = (
            loaders.DataLoaderShard(range(11), batch_size=2),
            loaders.SkipDataLoader(range(-2, 11), 1, batch_size=2),
        )
        built[:0] = accelerator.prepare(*undivided)
        return [torch.cat([accelerator.gather_for_metrics(batch) for batch in it]).tolist() for it in built]

    assert ranks.run(3, work) == [[list(range(11))] * 5 + [list(range(12))]] * 3


def test_prepared_objects_are_of_accelerates_classes_also_in_a_pickle():
    accelerator, layer = Accelerator(gradient_accumulation_steps=2), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    *_, shard, dispatcher = prepared = accelerator.prepare(
        layer, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), DataLoader(range(5), 2), DataLoader(Numbers(4))
    )
    copy = pickle.loads(pickle.dumps(accelerator))
    assert copy.state == accelerator.state == state.AcceleratorState() and isinstance(
        copy.state, state.AcceleratorState
    )
    for pair in ([shard, dispatcher], copy._dataloaders):
        kinds = (loaders.DataLoaderShard, loaders.DataLoaderDispatcher)
        assert [[isinstance(it, kind) for kind in kinds] for it in pair] == [[True, False], [False, True]]
    assert isinstance(prepared[1], AcceleratedOptimizer) and isinstance(prepared[2], AcceleratedScheduler)
    seen, by_hand = [], AcceleratedOptimizer(torch.optim.SGD(layer.parameters(), 1.0))
    for _ in shard:
        with accelerator.accumulate(layer):
            layer.bias.grad, before = torch.ones(1), layer.bias.item()
            by_hand.step()
            shown = accelerator.gradient_state
            seen.append((state.GradientState().sync_gradients, layer.bias.item() != before, shown.end_of_dataloader))
            assert shown.remainder == 1 and shown.active_dataloader is shard
    assert seen == [(False, False, False), (True, True, False), (True, True, True)]
    with pytest.raises(ConfigurationError, match="fsdp_plugin cannot be changed"):
        accelerator.state.fsdp_plugin = object()
    state.AcceleratorState._reset_state(reset_partial_state=True)
    assert state.PartialState._shared_state == {} and len(list(shard)) == 3


def test_trigger_sync_in_backward_averages_a_forward_pass_made_without_sync():
    def work():
        accelerator = paceline.Accelerator()
        model = accelerator.prepare(torch.nn.Linear(1, 1, bias=False))
        with accelerator.no_sync(model):
            losses = [model(torch.tensor([accelerator.process_index + at])).sum() for at in (0.0, 10.0)]
            accelerator.backward(losses[0])
        with accelerator.trigger_sync_in_backward(model):
            accelerator.backward(losses[1])
        return model.module.weight.grad.item()

    assert ranks.run(3, work) == [pytest.approx(12)] * 3


def test_helpers_equal_accelerates(monkeypatch):
    from accelerate import utils as peer

    from paceline.compat import machine

    batch = {"a": torch.arange(6).view(3, 2), "b": [torch.ones(3, dtype=torch.half)]}
    calls = [
        ("find_batch_size", batch),
        ("listify", batch),
        ("slice_tensors", batch, slice(1, 3)),
        ("concatenate", [batch, batch]),
        ("recursively_apply", torch.add, batch, 2),
        ("clean_state_dict_for_safetensors", {"a": batch["a"].T}),
        ("merge_dicts", {"a": {"b": 1}}, {"a": {"c": 2}}),
    ]
    for name, *arguments in calls:
        torch.testing.assert_close(getattr(operations, name)(*arguments), getattr(peer, name)(*arguments))
    assert operations.convert_outputs_to_fp32(lambda: batch)()["b"][0].dtype == torch.float32
    assert [operations.convert_bytes(it) for it in (5, 1500, 2**30)] == [
        peer.convert_bytes(it) for it in (5, 1500, 2**30)
    ]
    assert machine.is_torch_version(">=", "2.9") and not machine.compare_versions("numpy", "<", "1.0")
    monkeypatch.setenv("ACCELERATE_A", "1")
    before = dict(os.environ)
    with machine.patch_environment(accelerate_a="no", b=2):
        assert not machine.parse_flag_from_env("ACCELERATE_A") and machine.get_int_from_env(["C", "B"], 0) == 2
    with machine.clear_environment():
        assert not os.environ
    machine.purge_accelerate_environment(lambda: os.environ.update(ACCELERATE_A="2", ACCELERATE_B="2"))()
    assert os.environ == before
