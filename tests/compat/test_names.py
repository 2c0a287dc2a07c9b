"""The names and small behaviours that clients reach for. The installed Accelerate is the oracle."""

import ast
import importlib
import importlib.util
import os
import pickle
from pathlib import Path

import pytest
import ranks
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import paceline
from paceline import ConfigurationError, DataError, UnsupportedError, compat
from paceline.compat import loaders, machine, modules, shapes
from paceline.compat.accelerator import Accelerator


def defined(statements, is_package):
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from (one.id for one in getattr(node, "targets", None) or [node.target] if isinstance(one, ast.Name))
        elif isinstance(node, ast.ImportFrom) and is_package and node.level:
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.If | ast.Try):
            yield from defined(node.body + node.orelse, is_package)


def peers_names():
    root = Path(importlib.util.find_spec("accelerate").origin).parent
    for path in sorted(root.rglob("*.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        if "scripts" not in path.parts:  # Programs that its tests launch.
            names = defined(ast.parse(path.read_text()).body, path.stem == "__init__")
            yield module, [name for name in names if name[0] != "_"]


def test_every_public_name_of_accelerate_imports_and_those_that_do_not_work_are_refused_by_name():
    expected = dict(peers_names())
    expected["accelerate.accelerator"] += ["DataLoaderConfiguration", "FullyShardedDataParallelPlugin"]

    def work():
        compat.activate()
        refusals = 0
        for module, names in expected.items():
            found = importlib.import_module(module)
            for name in names:
                value = getattr(found, name)
                if getattr(value, "__module__", "") == "paceline.compat.refusals":
                    refusals += 1
                    with pytest.raises(UnsupportedError, match=name.removeprefix("megatron_lm_")):
                        value()
        with pytest.raises(UnsupportedError, match="KEYMAP"):
            assert "up" in importlib.import_module("accelerate.commands.menu.keymap").KEYMAP
        assert not importlib.util.find_spec("accelerate.no_such_module")
        return refusals

    assert sum(map(len, expected.values())) > 900
    assert ranks.run(1, work)[0] > 300


@pytest.mark.parametrize("stateful", [False, True])
def test_prepared_loader_has_accelerates_attributes(reused_ranks, stateful):
    def work():
        config = paceline.DataLoaderConfiguration(use_stateful_dataloader=stateful)
        loader = paceline.Accelerator(dataloader_config=config).prepare(DataLoader(range(12), 2))
        assert isinstance(loader, loaders.DataLoaderAdapter) and issubclass(type(loader), loaders.DataLoaderAdapter)
        base = loader.base_dataloader
        assert loader.use_stateful_dataloader == isinstance(base, StatefulDataLoader) == stateful
        assert not hasattr(base, "base_dataloader")
        shown = [(loader.iteration, loader.gradient_state.end_of_dataloader) for _ in range(2) for _ in loader]
        assert shown == [(0, False), (0, True), (1, False), (1, True)] and loader.iteration == 2
        loader.iteration = 7
        assert paceline.skip_first_batches(loader, 1).iteration == pickle.loads(pickle.dumps(loader)).iteration == 7
        loader.set_sampler(range(11, -1, -1))
        assert loader.get_sampler() == loader.sampler == range(11, -1, -1)
        base.collate_fn = list
        return next(iter(base)), next(iter(loader))

    assert reused_ranks.run(3, work) == [([at, at - 1],) * 2 for at in (11, 9, 7)]


def test_set_sampler_reaches_the_sampler_of_single_indices_or_says_that_there_is_none():
    accelerator = Accelerator()
    batches = DataLoader(torch.arange(4), None, sampler=BatchSampler(range(4), 2, False))
    for loader in accelerator.prepare(DataLoader(range(4), None), batches):
        loader.set_sampler([3, 1])
        assert torch.tensor([torch.as_tensor(batch).tolist() for batch in loader]).flatten().tolist() == [3, 1]
    with pytest.raises(ConfigurationError, match="from no sampler"):
        accelerator.prepare(DataLoader(range(4), batch_sampler=[[0], [1]])).set_sampler([1])


def test_attributes_of_a_subclass_come_before_accelerates():
    class Own(DataLoader):
        iteration = "mine"
        gradient_state = "also mine"

    loader = Accelerator().prepare(Own(range(4)))
    assert (loader.iteration, loader.gradient_state) == ("mine", "also mine")


def test_accelerator_and_its_objects_have_accelerates_attributes():
    accelerator, model = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=3), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    prepared = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), DataLoader([1]))
    assert all(one._is_accelerate_prepared is one._is_accelerator_prepared is True for one in prepared)
    assert (accelerator._models, accelerator._optimizers) == ([model], [prepared[1]])
    assert accelerator.native_amp and accelerator.deepspeed_plugin is None and not Accelerator().native_amp
    accelerator.step = 2
    with accelerator.accumulate(model):
        assert accelerator.sync_gradients


def test_debug_can_be_switched_on_in_a_running_job():
    def work():
        accelerator = Accelerator()
        accelerator.state.debug = True
        with pytest.raises(DataError, match="same collective calls"):
            (accelerator.gather if accelerator.is_main_process else paceline.utils.reduce)(torch.ones(1))
        accelerator.state.debug = False
        own = torch.arange(3) if accelerator.process_index == 1 else None
        return accelerator.state.debug, shapes.copy_tensor_to_devices(own).tolist()

    assert ranks.run(3, work) == [(False, [0, 1, 2])] * 3


@pytest.mark.parametrize(("package", "level"), [("paceline", 2), ("compat", 3), ("accelerate", 3)])
def test_stacklevel_counts_as_in_the_library_that_was_imported(package, level):
    def work():
        if package == "compat":
            compat.activate()
        library = importlib.import_module("paceline" if package == "paceline" else "accelerate")
        library.PartialState()
        logger = importlib.import_module(f"{library.__name__}.logging").get_logger("tested")
        records = []
        logger.logger.addFilter(records.append)

        def helper():
            logger.warning("text")
            logger.warning("text", stacklevel=level)
            if package != "accelerate":
                logger.warning_once("one")
                logger.warning_once("other", stacklevel=level)

        helper()
        return [record.funcName for record in records]

    assert ranks.run(1, work) == [["helper", "work"] * (1 if package == "accelerate" else 2)]


def test_purge_covers_a_test_class_and_its_subclasses():
    @machine.purge_accelerate_environment
    class Base:
        def test_base(self):
            os.environ["ACCELERATE_LEFT"] = "1"

    class Child(Base):
        def test_child(self):
            os.environ["ACCELERATE_LEFT"] = "1"

    Child().test_base()
    Child().test_child()
    assert "ACCELERATE_LEFT" not in os.environ


def test_dynamo_plugin_reads_its_variables_and_arguments_win(monkeypatch):
    from accelerate import utils as peer

    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    monkeypatch.setenv("ACCELERATE_DYNAMO_MODE", "reduce-overhead")
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "True")
    assert paceline.utils.TorchDynamoPlugin().to_kwargs() == peer.TorchDynamoPlugin().to_kwargs()
    chosen = Accelerator(dynamo_plugin=paceline.utils.TorchDynamoPlugin(mode="default")).state.dynamo_plugin
    assert (chosen.backend, chosen.mode) == ("eager", None)


def test_questions_about_models_and_tensors_are_answered_as_by_accelerate(tmp_path):
    from accelerate.utils import modeling, operations, other

    model = nn.Sequential(nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]), nn.BatchNorm1d(2))
    model[1].register_buffer("unsaved", torch.ones(3), persistent=False)
    for peer, name, *arguments in [
        (modeling, "compute_module_total_buffer_size"),
        (modeling, "get_non_persistent_buffers", True),
        (modeling, "get_non_persistent_buffers", True, True),
        (other, "get_module_children_bottom_up"),
        (other, "has_repeated_blocks"),
        (other, "is_repeated_blocks"),
        (other, "has_compiled_regions"),
        (other, "model_has_dtensor"),
    ]:
        assert getattr(modules, name)(model, *arguments) == getattr(peer, name)(model, *arguments), name
    batch = {"a": torch.ones(2, 3), "b": [torch.ones(2, dtype=torch.int8)]}
    assert shapes.get_shape(shapes.initialize_tensors(shapes.get_data_structure(batch))) == operations.get_shape(batch)
    assert [shapes.ignorant_find_batch_size(one) for one in (batch, "text", [])] == [2, None, None]
    assert modules.check_device_same("cuda", "cuda:0") and not modules.check_device_same("cuda", "cuda:1")
    weight = model[0][1].weight.detach().clone()
    paceline.disk_offload(model, tmp_path)
    found = modules.get_state_dict_from_offload(model[0][1], "0.1.weight", {"0.1.weight": ""})
    assert list(found) == ["0.1.weight"] and torch.equal(found["0.1.weight"], weight) and model[0][1].weight.is_meta
