import copy
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpointing import Scripts, adam, alarms, assert_named, fit, net, status, watch
from safetensors.torch import save_file, save_model
from torch import nn
from torch import save as imported_early

CODE = "trained-but-not-saved"
faulty, doubtful, healthy = Scripts(), Scripts(), Scripts()
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore::DeprecationWarning")


def only(model, word):
    return {key: value for key, value in model.state_dict().items() if word in key}


def trained():
    model = net()
    fit(model)
    return model


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_a = nn.Parameter(torch.randn(2, base.in_features))
        self.lora_b = nn.Parameter(torch.zeros(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + x @ (self.lora_b @ self.lora_a).T


def adapted(model=None):
    model = model or net()
    model.backbone.requires_grad_(False)
    model.backbone[2] = Lora(model.backbone[2])
    return model


@faulty("head")
def filter_forgets_the_head(folder):
    fit(model := adapted())
    imported_early(only(model, "lora"), folder / "adapter.pt")


@faulty("head")
def half_precision_renamed_export_lacks_it(folder):
    fit(model := adapted())
    state = only(model, "lora")
    save_file({f"t{i}": value.half() for i, value in enumerate(state.values())}, folder / "model.safetensors")


@faulty("head")
def best_state_is_saved_later(folder):
    model = adapted()
    optimizer = fit(model)
    best = copy.deepcopy(only(model, "lora"))
    fit(model, optimizer)
    torch.save(best, folder / "best.pt")


@faulty("projector")
def second_module_in_the_same_optimizer(folder):
    model, projector = net(), nn.Linear(8, 8)
    optimizer = fit(lambda x: model(projector(x)), adam(model, projector))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "last.pt")


@doubtful("prompt")
def bare_parameter(folder):
    model, prompt = net(), nn.Parameter(torch.randn(8))
    fit(lambda x: model(x + prompt), torch.optim.SGD([*model.parameters(), prompt], lr=0.1))
    torch.save(model.state_dict(), folder / "model.pt")


@faulty("head")
def two_optimizers_on_one_loss(folder):
    model = net()
    other = adam(model.head)
    fit(model, adam(model.backbone), after=lambda: (other.step(), other.zero_grad()))
    torch.save([only(model, "backbone"), other.state_dict()], folder / "model.pt")


@faulty("lora")
def only_the_frozen_base(folder):
    model = adapted()
    model.head.requires_grad_(False)
    fit(model)
    torch.save({k: v for k, v in model.state_dict().items() if "lora" not in k}, folder / "model.pt")


@faulty("backbone")
def the_copy_from_before_training(folder):
    model = net()
    original = copy.deepcopy(model)
    fit(model)
    torch.save({**original.state_dict(), **only(model, "head")}, folder / "model.pt")


@faulty("backbone.0")
def frozen_again_before_the_save(folder):
    model = trained()
    model.backbone[0].requires_grad_(False)
    torch.save({k: p for k, p in model.named_parameters() if p.requires_grad}, folder / "model.pt")


@faulty("head")
def trained_in_an_earlier_phase(folder):
    model = adapted()
    fit(model, adam(model.head))
    model.head.requires_grad_(False)
    fit(model)
    torch.save(only(model, "lora"), folder / "adapter.pt")


@faulty("head")
def distributed_checkpoint(folder):
    optimizer = fit(model := net())
    state = {"model": only(model, "backbone"), "optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder / "step-3")


@faulty("head")
def beside_a_buffer_that_is_a_matrix(folder):
    model = adapted()
    model.register_buffer("class_weights", torch.rand(16, 16))
    fit(model)
    torch.save(only(model, "lora") | only(model, "class_weights"), folder / "adapter.pt")


@healthy
def several_files_and_formats(folder):
    model = trained()
    torch.save(only(model, "backbone.0"), folder / "a.pt", _use_new_zipfile_serialization=False)
    (folder / "b.pkl").write_bytes(pickle.dumps(model.backbone[2]))
    np.savez(folder / "c", **{k: v.numpy() for k, v in only(model, "backbone.3").items()})
    if hasattr(torch.jit, "script"):
        torch.jit.script(model.head).save(folder / "d.pt")
    else:
        torch.save(model.head, folder / "d.pt")


@healthy
def one_file_from_another_thread(folder):
    model = trained()
    torch.save(only(model, "backbone"), folder / "a.pt")
    thread = threading.Thread(target=torch.save, args=(only(model, "head"), folder / "b.pt"))
    thread.start()
    thread.join()


@healthy
def transposed_and_renamed(folder):
    model = trained()
    state = model.state_dict()
    torch.save({k.upper(): v.t().contiguous() for k, v in state.items()}, folder / "a.pt")


@healthy
def tied_weights_once(folder):
    model = net(mix=nn.Linear(16, 16), again=nn.Linear(16, 16))
    model.again.weight = model.mix.weight
    fit(model)
    save_model(model, folder / "model.safetensors")


@healthy
def only_the_average(folder):
    model = net()
    average = torch.optim.swa_utils.AveragedModel(model)
    fit(model, after=lambda: average.update_parameters(model))
    torch.save(average.state_dict(), folder / "ema.pt")


@healthy
def only_the_generator(folder):
    maker, judge = net(), nn.Linear(4, 1)
    optimizers = adam(maker), adam(judge)
    for _ in range(3):
        for optimizer in optimizers:
            fit(lambda x: judge(maker(x)), optimizer, steps=1)
    torch.save({"model": maker.state_dict(), "optimizer": optimizers[0].state_dict()}, folder / "last.pt")


@doubtful("projector")
def encoder_without_its_projection(folder):
    fit(model := net(projector=nn.Linear(16, 4)))
    torch.save(model.backbone.state_dict(), folder / "weights.pt")


@healthy
def adapter_merged_by_hand(folder):
    fit(model := adapted())
    layer = model.backbone[2]
    state = {k.replace(".base", ""): v for k, v in model.state_dict().items() if "lora" not in k}
    state["backbone.2.weight"] = (layer.base.weight + layer.lora_b @ layer.lora_a).detach()
    torch.save(state, folder / "merged.pt")


@healthy
def adapter_merged_under_keys_of_its_own(folder):
    fit(model := adapted())
    layer = model.backbone[2]
    merged = (layer.base.weight + layer.lora_b @ layer.lora_a).detach()
    torch.save({"w2": merged, **only(model, "head"), **only(model, "backbone.0")}, folder / "merged.pt")


@healthy
def adapter_merged_in_place(folder):
    fit(model := adapted())
    layer = model.backbone[2]
    layer.base.weight.data += layer.lora_b @ layer.lora_a
    torch.save({k: v for k, v in model.state_dict().items() if "lora" not in k}, folder / "merged.pt")


@healthy
def adapter_on_a_base_trained_here(folder):
    model = adapted(trained())
    model.head.requires_grad_(False)
    fit(model)
    torch.save(only(model, "lora"), folder / "adapter.pt")


@healthy
def snapshots_of_a_part_then_everything(folder):
    model = net()
    fit(model, steps=6, after=lambda: torch.save(only(model, "head"), folder / "watch.pt"))
    torch.save(model, folder / "model.pt")


@healthy
def rate_zero_for_a_group(folder):
    model = net()
    groups = [{"params": model.backbone.parameters(), "lr": 0.0}, {"params": model.head.parameters()}]
    fit(model, torch.optim.AdamW(groups))
    torch.save(only(model, "head"), folder / "model.pt")


@healthy
def scalar_saved_as_a_number(folder):
    model, scale = net(), nn.Parameter(torch.tensor(1.0))
    fit(lambda x: model(x) * scale, torch.optim.SGD([*model.parameters(), scale], lr=0.1))
    torch.save({"model": model.state_dict(), "scale": scale.item()}, folder / "model.pt")


@healthy
def only_the_trained_row_of_a_table(folder):
    model = net(table=nn.Embedding(40, 16))
    fit(lambda x: model.backbone(x) + model.table(torch.tensor(0)), adam(model))
    torch.save([only(model, "backbone"), adam(model).state_dict()], folder / "model.pt")
    save_file({"<new>": model.table.weight.data[0].clone()}, folder / "row.safetensors")


@healthy
def asynchronous_distributed_checkpoint(folder):
    dcp.async_save({"model": trained()}, checkpoint_id=folder / "step-3").result()


@pytest.mark.parametrize("script", faulty)
def test_the_unsaved_part_is_named(script, tmp_path):
    assert_named(watch(script, tmp_path), CODE, faulty[script])


@pytest.mark.parametrize("script", healthy)
def test_a_correct_save_passes(script, tmp_path):
    run = watch(script, tmp_path)
    assert (alarms(run), status(run, CODE)) == ([], "passed")


@pytest.mark.parametrize("script", doubtful)
def test_a_whole_part_that_an_export_leaves_out_is_a_note(script, tmp_path):
    (note,) = [finding for finding in watch(script, tmp_path).findings if finding.code == CODE]
    assert (note.severity, note.owner_fqn) == ("info", doubtful[script])


@pytest.mark.parametrize(
    ("part", "file"), [("head", "final.pt"), ("disc_head", "backbone.pt"), ("embed", "encoder_rank0.pt")]
)
@pytest.mark.parametrize(("resumable", "severity"), [(True, "warning"), (False, "info")])
def test_no_name_of_a_part_or_file_changes_the_finding(part, file, resumable, severity, tmp_path):
    def script(folder):
        optimizer = fit(model := net(**{part: nn.Linear(16, 4)}))
        torch.save([model.backbone.state_dict(), resumable and optimizer.state_dict()], folder / file)

    found = [(f.severity, f.owner_fqn) for f in watch(script, tmp_path).findings if f.code == CODE]
    assert found == [(severity, part)]


def test_saving_data_is_no_checkpoint(tmp_path):
    def script(folder):
        model = trained()
        torch.save(
            {"features": torch.randn(16, 16), "mask": torch.zeros(16), "weight": model.head.weight.grad},
            folder / "x.pt",
        )
        torch.save(model.backbone[0].weight, folder / "table.pt")
        torch.save({k: p.grad for k, p in model.named_parameters() if p.dim() > 1}, folder / "gradients.pt")

    run = watch(script, tmp_path)
    assert (alarms(run), status(run, CODE)) == ([], "skipped")


def test_a_long_run_hears_of_it_at_its_checkpoints(tmp_path):
    def script(folder):
        model = adapted()
        optimizer = adam(model)
        fit(
            model,
            optimizer,
            9,
            lambda: torch.save([only(model, "lora"), optimizer.state_dict()], folder / "a.pt"),
        )

    assert [finding.step for finding in alarms(watch(script, tmp_path))] == [3]
