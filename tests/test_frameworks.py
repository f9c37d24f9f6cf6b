"""Lightning and Accelerate: the examples equal the plain loop, and the usual ways are right or refused."""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import recplug
from tests.ranks import RankGroup, on_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"
MAX_NORM = 0.01
MANUAL = {"optimizer": {"name": "rowwise_adagrad", "lr": 0.05, "step": "manual"}}
IN_BACKWARD = {"optimizer": {"name": "rowwise_adagrad", "lr": 0.05}}
STRATEGY, ACCELERATOR = r"recplug\.lightning\.RecplugStrategy", r"recplug\.accelerate\.RecplugAccelerator"


def _launched(function, *args):
    """The pooled ranks look as if torchrun had started them, and keep none of Accelerate's global state."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    variables = {"RANK": rank, "WORLD_SIZE": ranks, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "OMP_NUM_THREADS": 1}  # the group exists already
    with (
        patch.dict(os.environ, {name: str(value) for name, value in variables.items() if ranks > 1}),
        patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
    ):
        if ranks == 1:  # as without a launcher
            del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
        try:
            function(*args)
        finally:
            _forget_accelerate()


def _forget_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def refused(match):
    return pytest.raises(recplug.ConfigError, match=match)


def start(count=4):
    """The examples' batches and model, with their seed."""
    from own_model import TwoTowers, clicks

    torch.manual_seed(0)
    return [clicks(128) for _ in range(count)], TwoTowers()


def loader_of(batches):
    return DataLoader(batches, collate_fn=lambda one: one[0])


def loss_of(model, batch):
    return nn.functional.binary_cross_entropy_with_logits(model(batch[0]).float(), batch[1])


def dense(model):
    return [each for name, each in model.named_parameters() if "embedding_bags" not in name]


def fused_and_dense(model):
    named = {name: each for name, each in model.named_parameters() if "embedding_bags" not in name}
    adam = KeyedOptimizerWrapper(named, lambda parameters: torch.optim.Adam(parameters, lr=0.01))
    return CombinedOptimizer([adam, model.fused_optimizer])


def plain_loop(config, count=4, epochs=1, *, used=None, micro=1, bf16=False, clip=None, shuffle=False, decays=(1, 1)):
    batches, model = start(count)
    model = recplug.shard(model, config)
    optimizers = torch.optim.Adam(dense(model), lr=0.01), model.fused_optimizer
    sampler = DistributedSampler(batches[:used], shuffle=shuffle)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for step, index in enumerate(sampler, 1):
            with contextlib.nullcontext() if step % micro == 0 else model.no_sync():
                with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                    loss = loss_of(model, batches[index])
                (loss / micro).backward()
            if step % micro == 0:
                if clip == "all":
                    assert recplug.clip_grad_norm_(model, MAX_NORM) > MAX_NORM or epoch > 1
                elif clip == "dense":
                    assert nn.utils.clip_grad_norm_(dense(model), MAX_NORM / 100) > MAX_NORM / 100
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        for optimizer, factor in zip(optimizers, decays, strict=True):
            for group in optimizer.param_groups:
                group["lr"] *= factor
    return model


def assert_equal(model, expected):
    """Tables and dense weights, on rank 0."""
    torch.testing.assert_close(recplug.full_state_dict(model), recplug.full_state_dict(expected), rtol=0, atol=1e-6)


def steps_of(function, *args):
    """A run that started afresh would end with the same weights as one that resumed, but take more steps."""
    _forget_accelerate()
    steps = []
    with register_optimizer_step_post_hook(lambda each, *_: steps.append(type(each))):
        result = function(*args)
    return steps.count(torch.optim.Adam), result


def _without_a_launcher(folder):
    for name, options in [("with_accelerate", {}), ("with_lightning", {"used": 12, "shuffle": True})]:
        dist.destroy_process_group()
        result = importlib.import_module(name).main(f"{folder}/{name}", 1)
        model = result.lightning_module.towers if options else result
        assert_equal(model, plain_loop(MANUAL, 16, micro=2, bf16=True, clip="all", **options))


def test_the_examples_equal_the_plain_loop_on_one_rank_without_a_launcher(tmp_path):
    with contextlib.closing(RankGroup(1, "gloo")) as alone:  # not a pooled one, since it loses its group
        alone.call(_launched, (_without_a_launcher, str(tmp_path)), {})


# Lightning


def lightning_module(sharded_by=None, optimizer=lambda self: torch.optim.Adam(self.parameters(), lr=0.01)):
    from with_lightning import ClickModel

    class Module(ClickModel):
        configure_optimizers = optimizer

        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"any_object": Path()})
            self.towers = towers

        def configure_model(self):
            if sharded_by and self.towers is towers:
                self.towers = recplug.shard(towers, sharded_by)

        def test_step(self, batch):
            self.validation_step(batch)

        def predict_step(self, batch):
            return self.towers(batch[0])

    batches, towers = start()
    with torch.random.fork_rng():  # so that the tables start as the plain loop's do
        return Module(), loader_of(batches)


def trainer(strategy, **options):
    import lightning

    from recplug.lightning import RecplugStrategy

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"max_epochs": 1, "devices": dist.get_world_size(), "enable_checkpointing": "callbacks" in options}
    strategy = RecplugStrategy(strategy) if isinstance(strategy, dict) else strategy
    return lightning.Trainer(accelerator="cpu", strategy=strategy, **quiet, **usual | options)


def combined(self):
    return fused_and_dense(self.trainer.strategy.sharded if hasattr(self.trainer.strategy, "sharded") else self.towers)


def dense_only(self):
    return torch.optim.Adam(dense(self), lr=0.01)


def _lightning_example(folder):
    import with_lightning

    assert steps_of(with_lightning.main, folder, 1)[0] == 3
    steps, resumed = steps_of(with_lightning.main, folder, 3)
    assert steps == 6
    options = {"micro": 2, "bf16": True, "clip": "all", "shuffle": True, "decays": (0.9, 1)}
    assert_equal(resumed.lightning_module.towers, plain_loop(MANUAL, 16, 3, used=12, **options))
    assert sorted(os.listdir(folder)) == ["epoch=2-step=9.ckpt", "last.ckpt"]

    with pytest.raises(IsADirectoryError, match=r"ckpt_path=.*recplug\.load_checkpoint"):
        with_lightning.ClickModel.load_from_checkpoint(f"{folder}/last.ckpt")
    unsharded = with_lightning.ClickModel().to_empty(device="cpu")
    recplug.load_checkpoint(f"{folder}/last.ckpt", unsharded, weights_only=True)
    if whole := recplug.full_state_dict(resumed.lightning_module):
        torch.testing.assert_close(unsharded.state_dict(), whole, rtol=0, atol=0)


def test_the_lightning_example_resumes_and_equals_the_plain_loop(tmp_path):
    on_ranks(2, _launched, _lightning_example, str(tmp_path))


def _lightning_evaluates(folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    module, loader = lightning_module()
    saves = ModelCheckpoint(folder, monitor="step", mode="max", save_top_k=2, save_last="link")
    trainer(IN_BACKWARD, max_epochs=3, callbacks=saves).fit(module, loader, loader)
    assert sorted(os.listdir(folder)) == ["epoch=1-step=4.ckpt", "epoch=2-step=6.ckpt", "last.ckpt"]
    plain = plain_loop(IN_BACKWARD, epochs=3, shuffle=True)
    assert_equal(module.towers, plain)
    with refused("another config"):
        trainer(MANUAL).fit(module, loader)
    module.head = nn.Linear(1, 1)
    with refused("added or unfrozen"):
        trainer(IN_BACKWARD).fit(module, loader)

    with torch.no_grad():
        loss = torch.stack([loss_of(plain, batch) for batch in loader]).mean().item()
        logits = [plain(features) for features, _ in loader][dist.get_rank() :: 2]
    for method in ("validate", "test", "predict"):
        module, loader = lightning_module()
        result = getattr(trainer(IN_BACKWARD), method)(module, loader, ckpt_path=f"{folder}/last.ckpt")
        torch.testing.assert_close(result, logits if method == "predict" else [{"loss": loss}], rtol=0, atol=1e-6)
    with refused(r"different numbers of batches, \[\[2\], \[1\]\]"):
        trainer(IN_BACKWARD).predict(module, loader_of(loader.dataset[:3]))

    module.on_save_checkpoint = module.on_load_checkpoint = lambda saved: saved["state_dict"].update(bias=torch.ones(1))
    with refused("would ignore"):
        module.trainer.save_checkpoint(f"{folder}/last.ckpt")
    with refused("would ignore"):
        trainer(IN_BACKWARD).validate(module, loader, ckpt_path=f"{folder}/last.ckpt")


def test_lightning_keeps_the_top_checkpoints_and_evaluates_them(tmp_path):
    on_ranks(2, _launched, _lightning_evaluates, str(tmp_path))


def _lightning_optimizers(folder):
    from lightning.pytorch.plugins import MixedPrecision

    def scheduled(self):
        return [optimizer := combined(self)], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    for config, optimizer, max_norm, plain in [
        (MANUAL, scheduled, MAX_NORM, {"clip": "all", "decays": (0.5, 0.5)}),
        (IN_BACKWARD, dense_only, MAX_NORM / 100, {"clip": "dense"}),
    ]:
        for epochs in (1, 2):
            module, loader = lightning_module(optimizer=optimizer)
            fits = trainer(config, max_epochs=epochs, gradient_clip_val=max_norm)
            assert steps_of(fits.fit, module, loader, None, None, folder if epochs > 1 else None)[0] == 2
            fits.save_checkpoint(folder)
        assert_equal(module.towers, plain_loop(config, epochs=2, shuffle=True, **plain))

    module, loader = lightning_module()
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024))
    with patch.object(scaled, "forward_context", contextlib.nullcontext):  # so that only the scaler differs
        trainer(MANUAL, plugins=scaled, accumulate_grad_batches=2, gradient_clip_val=MAX_NORM).fit(module, loader)
    assert_equal(module.towers, plain_loop(MANUAL, micro=2, clip="all", shuffle=True))

    def by_hand(batch):
        module.manual_backward(loss_of(module.towers, batch))
        module.optimizers().step()
        module.optimizers().zero_grad()

    module, loader = lightning_module()
    module.automatic_optimization, module.training_step = False, by_hand
    trainer(MANUAL).fit(module, loader)
    assert_equal(module.towers, plain_loop(MANUAL, shuffle=True))


def test_lightning_with_other_optimizers_a_scaler_and_manual_optimization(tmp_path):
    on_ranks(2, _launched, _lightning_optimizers, str(tmp_path / "saved"))


def _lightning_refusals(folder):
    from lightning import Fabric
    from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
    from lightning.pytorch.strategies import DDPStrategy

    from recplug.lightning import RecplugStrategy

    class Unwrapped(DDPStrategy):
        def configure_ddp(self):
            pass

    class Averaging(WeightAveraging):
        def setup(self, *_, **__):  # which cannot copy meta tables
            pass

    by_value = {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}
    for strategy, sharded_by, options, match in [
        ("ddp", IN_BACKWARD, {}, STRATEGY),
        (Unwrapped(), IN_BACKWARD, {"callbacks": ModelCheckpoint(folder)}, f"checkpoints.*{STRATEGY}"),
        (Unwrapped(), IN_BACKWARD, {"gradient_clip_val": 1.0}, f"clipping.*{STRATEGY}"),
        (Unwrapped(), IN_BACKWARD, {"accumulate_grad_batches": 2}, "step: manual"),
        (IN_BACKWARD, None, {"accumulate_grad_batches": 2}, "step: manual"),
        (IN_BACKWARD, None, {"gradient_clip_val": 1.0}, "step: manual"),
        (MANUAL, None, by_value, "max_gradient"),
        (MANUAL, None, {"precision": "bf16-true"}, "bf16-mixed"),
        (MANUAL, None, {"callbacks": Averaging(), "enable_checkpointing": False}, "weight averaging"),
        (MANUAL, MANUAL, {}, "sharded already"),
        ({}, None, {}, "your Adam holds table"),
    ]:
        with refused(match):
            trainer(strategy, **options).fit(*lightning_module(sharded_by))
    with refused("fused_optimizer"):
        trainer(MANUAL).fit(*lightning_module(optimizer=dense_only))
    module, loader = lightning_module(optimizer=lambda _: too_early)
    too_early = torch.optim.Adam(module.parameters())
    with refused("in configure_optimizers"):
        trainer(IN_BACKWARD).fit(module, loader)
    with refused(STRATEGY):
        trainer("ddp").validate(*lightning_module(IN_BACKWARD))
    with refused("start_method"):
        RecplugStrategy(start_method="spawn")

    module, loader = lightning_module(MANUAL, combined)
    (fits := trainer(Unwrapped(), accumulate_grad_batches=2)).fit(module, loader)
    assert_equal(module.towers, plain_loop(MANUAL, micro=2, shuffle=True))
    with refused(STRATEGY):
        fits.save_checkpoint(f"{folder}/own.ckpt")
    with refused(r"recplug\.save_checkpoint"):
        Fabric(accelerator="cpu", devices=2).save(f"{folder}/fabric.ckpt", {"model": module.towers})
    assert os.listdir(folder) == []


def test_lightnings_usual_ways_are_right_or_refused(tmp_path):
    on_ranks(2, _launched, _lightning_refusals, str(tmp_path))


def _lightning_on_one_rank(folder):
    for strategy, sharded_by in [("auto", IN_BACKWARD), (IN_BACKWARD, None)]:
        module, loader = lightning_module(sharded_by, dense_only)
        trainer(strategy).fit(module, loader)
        assert_equal(module.towers, plain_loop(IN_BACKWARD, shuffle=not sharded_by))
    with refused(STRATEGY):
        trainer("auto", enable_checkpointing=True, default_root_dir=folder).fit(*lightning_module(IN_BACKWARD))


def test_lightning_on_one_rank(tmp_path):
    on_ranks(1, _launched, _lightning_on_one_rank, str(tmp_path))


# Accelerate


def accelerator(config=None, **options):
    from accelerate import Accelerator

    from recplug.accelerate import RecplugAccelerator

    _forget_accelerate()
    options = {"cpu": True} | options
    return Accelerator(**options) if config is None else RecplugAccelerator(config, **options)


def accelerated_epoch(accelerator, model, optimizer, batches, clip=lambda: None):
    for batch in accelerator.prepare(loader_of(batches)):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                clip()
            optimizer.step()
            optimizer.zero_grad()


def _accelerate_example(folder):
    import with_accelerate

    assert steps_of(with_accelerate.main, folder, 1)[0] == 4
    steps, model = steps_of(with_accelerate.main, folder, 3)
    assert steps == 8
    assert_equal(model, plain_loop(MANUAL, 16, 3, micro=2, bf16=True, clip="all", decays=(0.9, 1)))


def test_the_accelerate_example_resumes_and_equals_the_plain_loop(tmp_path):
    on_ranks(2, _launched, _accelerate_example, str(tmp_path))


def _accelerate_options():
    from accelerate.utils import DataLoaderConfiguration, DDPCommunicationHookType, DistributedDataParallelKwargs

    ours = accelerator(MANUAL, kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
    batches, model = start()
    model.unused = nn.Parameter(torch.zeros(1))
    optimizer, model = ours.prepare(torch.optim.Adam(model.parameters(), lr=0.01), model)
    accelerated_epoch(ours, model, optimizer, batches)
    del ours.unwrap_model(model).unused
    assert_equal(model, plain_loop(MANUAL))
    with refused("several optimizers"):
        ours.prepare(model.fused_optimizer)
    hooked = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    with refused("dense_comm"):
        accelerator(MANUAL, kwargs_handlers=[hooked]).prepare(start()[1])
    uneven = accelerator(MANUAL, dataloader_config=DataLoaderConfiguration(even_batches=False))
    assert len(uneven.prepare(loader_of(batches))) == 2
    with refused(r"\[2, 1\].*even_batches"):
        uneven.prepare(loader_of(batches[:3]))


def test_the_accelerator_takes_ddps_options_and_the_optimizer_first():
    on_ranks(2, _launched, _accelerate_options)


def _accelerate_saves(folder):
    from accelerate.utils import ProjectConfiguration

    for epoch in range(2):  # with a model that the script has sharded, and names that Accelerate chooses
        naming = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1, iteration=epoch)
        ours, (batches, model) = accelerator({}, gradient_accumulation_steps=2, project_config=naming), start()
        model = recplug.shard(model, MANUAL)
        optimizer, model = ours.prepare(fused_and_dense(model), model)
        if epoch:
            ours.load_state()
        accelerated_epoch(ours, model, optimizer, batches)
        ours.save_state()
    assert os.listdir(f"{folder}/checkpoints") == ["checkpoint_1"]
    plain = plain_loop(MANUAL, epochs=2, micro=2)
    assert_equal(model, plain)

    whole = recplug.full_state_dict(plain)
    torch.testing.assert_close(ours.get_state_dict(model), whole)
    ours.save_model(model, folder)
    if whole:
        torch.testing.assert_close(load_file(f"{folder}/model.safetensors"), whole)
    with refused("get_state_dict"):
        ours.save({"model": ours.unwrap_model(model).state_dict()}, f"{folder}/model.pt")
    with refused("whole model"):
        ours.clip_grad_norm_(list(model.parameters())[:-1], 1.0)
    with refused("2-norm"):
        ours.clip_grad_norm_(model.parameters(), 1.0, norm_type=1)
    with refused("max_gradient"):
        ours.clip_grad_value_(model.parameters(), 1.0)
    with patch.dict(os.environ, WORLD_SIZE="1", LOCAL_RANK="-1"), refused("cpu=True"):
        accelerator(MANUAL, cpu=False).prepare(start()[1])


def test_the_accelerator_saves_whole_tables_or_refuses(tmp_path):
    on_ranks(2, _launched, _accelerate_saves, str(tmp_path))


def _plain_accelerator(folder):
    usual, (batches, model) = accelerator(), start()
    model = recplug.shard(model, IN_BACKWARD)
    optimizer = usual.prepare(torch.optim.Adam(dense(model), lr=0.01))
    accelerated_epoch(usual, model, optimizer, batches, lambda: usual.clip_grad_norm_(dense(model), MAX_NORM / 100))
    assert_equal(model, plain_loop(IN_BACKWARD, clip="dense"))
    usual.save_state(folder)  # of the dense optimizer, which is all that is prepared
    for use in (
        lambda: usual.get_state_dict(model),
        lambda: usual.save_model(model, folder),
        lambda: usual.clip_grad_norm_(model.parameters(), 1.0),
        lambda: usual.prepare(model.fused_optimizer),
        lambda: (usual.prepare_optimizer(model.fused_optimizer, False), usual.save_state(folder)),
        lambda: usual.prepare(model),
    ):
        with refused(ACCELERATOR):
            use()
    with refused("step: manual"):
        accelerated_epoch(accelerator(gradient_accumulation_steps=2), model, optimizer, batches)
    with refused("step: manual"):  # without `accumulate`
        accelerator(gradient_accumulation_steps=2).backward(loss_of(model, batches[0]))
    with refused("step: manual"):  # by hand
        accelerator({}).no_sync(model)

    usual, (batches, model) = accelerator(gradient_accumulation_steps=2), start()
    model = recplug.shard(model, MANUAL)
    accelerated_epoch(usual, model, usual.prepare_optimizer(fused_and_dense(model), False), batches)
    assert_equal(model, plain_loop(MANUAL, micro=2))


def test_accelerates_usual_ways_are_right_or_refused(tmp_path):
    on_ranks(2, _launched, _plain_accelerator, str(tmp_path))


def _plain_accelerator_on_one_rank(folder):
    usual, (batches, model) = accelerator(), start()
    model = recplug.shard(model, IN_BACKWARD)
    model, optimizer = usual.prepare(model, fused_and_dense(model))
    accelerated_epoch(usual, model, optimizer, batches)
    assert_equal(model, plain := plain_loop(IN_BACKWARD))
    loaded = recplug.shard(start()[1], IN_BACKWARD)
    loaded.load_state_dict(usual.get_state_dict(model))
    assert_equal(loaded, plain)
    for save in (lambda: usual.save_state(folder), lambda: usual.save_model(model, folder)):
        with refused(ACCELERATOR):
            save()


def test_a_plain_accelerator_on_one_rank(tmp_path):
    on_ranks(1, _launched, _plain_accelerator_on_one_rank, str(tmp_path))
