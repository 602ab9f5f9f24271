"""`hyperhooks check` on scripts: what it prints, and that a script does nothing once it is taken over."""

import json
import sys

import psutil
import pytest
from checking import check_script, not_set_up
from scripts import write_script
from support import SHARED, cli, free_port, needs_shared

import hyperhooks

MODEL = """
import atexit, os, pathlib, sys
import torch, torch.nn.functional as F
from torch import nn

class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(60, 8), nn.Linear(16, 60)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])

def loss_of(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

def step(model, tokens):
    loss_of(model, tokens).backward()
    optimizer.step()
    optimizer.zero_grad()

torch.manual_seed(0)
text = torch.randint(10, 60, (400, 8))
model = Decoder()
"""
LOOP = "for tokens in text.split(4):\n    step(model, tokens)\n"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)\n"


def script(folder, body, before=""):
    return write_script(folder, MODEL + before + OPTIMIZER + body)


def alarms(run):
    assert not not_set_up(run)
    return [(finding.code, finding.owner_fqn) for finding in run.findings if finding.is_alarm]


def test_the_script_never_gets_control_back(tmp_path):
    body = """
def note_worker(_):
    pathlib.Path(f"worker-{os.getpid()}").touch()

atexit.register(pathlib.Path("late-atexit").touch)
print("hello", os.environ["WANDB_MODE"])
torch.save(text, "cache.pt")
loader = torch.utils.data.DataLoader(torch.load("cache.pt"), 4, num_workers=2, worker_init_fn=note_worker)
try:
    for tokens in loader:
        step(model, tokens)
except BaseException:
    pathlib.Path("late-except").touch()
finally:
    pathlib.Path("late-finally").touch()
"""
    done = cli("check", "--json", script(tmp_path, body), "--json", cwd=tmp_path, WANDB_MODE="online")
    told = json.loads(done.stdout)
    assert (done.returncode, told["verdict"]) == (1, "faults"), done.stderr
    assert told["findings"][0]["owner_fqn"] == "rnn"
    assert {"change-the-future": "failed", "run-it-twice": "passed"}.items() <= {
        check["name"]: check["status"] for check in told["checks"]
    }.items()
    assert "hello offline" in done.stderr
    assert not list(tmp_path.glob("late-*")) and not (tmp_path / "cache.pt").exists()
    workers = [int(path.name.partition("-")[2]) for path in tmp_path.glob("worker-*")]
    alive = [psutil.Process(pid).status() for pid in workers if psutil.pid_exists(pid)]
    assert len(workers) == 2 and set(alive) <= {"zombie"}

    row = next(line for line in done.stderr.splitlines() if "row 0" in line).partition("«")[2].rstrip("»")
    files = [path for path in (tmp_path / "hyperhooks_runs").rglob("*") if path.is_file()]
    assert len(row.split()) == 6 and not any(row.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(model.state_dict(), 'last.pt')",
        "torch.save(model.state_dict(), open('last.pt', 'wb'))",
        "from safetensors.torch import save_file; save_file(model.state_dict(), 'last.pt')",
    ],
)
def test_no_save_gets_through(save, tmp_path):
    (tmp_path / "last.pt").write_text("precious")
    body = f"torch.save(1, 'last.pt')\n{LOOP}    {save}\n"
    outcome = check_script(script(tmp_path, body), folder=tmp_path)
    assert alarms(outcome.run) == [("sees-the-future", "rnn")]
    assert "about to save at train.py:" in outcome.stderr
    assert (tmp_path / "last.pt").read_text() == "precious"


@pytest.mark.slow
def test_a_model_that_is_saved_before_training_leaves_nothing_in_a_second_checks_way(tmp_path):
    before = (
        "from transformers import GPT2Config, GPT2Model\n"
        "GPT2Model(GPT2Config(n_layer=1, n_embd=12)).save_pretrained('start')\n"
        "GPT2Model.from_pretrained('start')\n"
    )
    assert "[sees-the-future]" in cli("check", script(tmp_path, LOOP, before), cwd=tmp_path).stdout
    assert not list((tmp_path / "start").iterdir())


@pytest.mark.parametrize("clears", [False, True])
def test_passes_are_micro_batches_only_if_their_gradients_add_up(clears, tmp_path):
    source = f"""
        import torch
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(20):
            for x in torch.randn(3, 8, 4):
                if {clears}:
                    optimizer.zero_grad()
                (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    run = check_script(write_script(tmp_path, source), folder=tmp_path).run
    split = next(check for check in run.checks if check.name == "split-the-batch")
    assert split.status == ("skipped" if clears else "failed")


def test_a_script_of_two_steps_is_checked_at_its_end(tmp_path):
    body = "atexit.register(pathlib.Path('late').touch)\nstep(model, text[:4])\nstep(model, text[4:8])"
    assert alarms(check_script(script(tmp_path, body), folder=tmp_path).run) == [("sees-the-future", "rnn")]
    assert not (tmp_path / "late").exists()


DDP = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
text = text[torch.distributed.get_rank() :: 2]
"""
SHORT = """
def train():
    for tokens in text[:12].split(4):
        try:
            step(model, tokens)
        finally:
            print("a step is over")
    {end}

try:
    train()
finally:
    pathlib.Path("late").touch()
"""


@pytest.mark.parametrize(
    ("before", "end", "ranks"),
    [
        ("", "pass", 1),
        ("", "sys.exit()", 1),
        pytest.param("model = torch.compile(model, backend='eager')", "pass", 1, marks=pytest.mark.slow),
        pytest.param(DDP, "pass", 2, marks=pytest.mark.slow),
    ],
    ids=["returns", "exits", "compiled", "ddp"],
)
def test_a_short_script_ends_before_its_finally(before, end, ranks, tmp_path):
    path = script(tmp_path, SHORT.format(end=end), before + "\n")
    outcome = check_script(path, folder=tmp_path, ranks=ranks)
    assert outcome.run.steps == 3 and not (tmp_path / "late").exists(), outcome.stderr
    assert "`finally` at train.py:" in outcome.stderr
    assert "compile" in before or alarms(outcome.run) == [("sees-the-future", "rnn")]


THREE_STEPS = "for tokens in text[:12].split(4):\n    step(model, tokens)\n    open('log', 'a').write('.')\n"


@pytest.mark.parametrize(
    "effect",
    [
        "pathlib.Path('old/notes').write_text('new')",
        pytest.param("import shutil; shutil.rmtree('old')", marks=pytest.mark.slow),
        pytest.param("os.system('echo new > old/notes')", marks=pytest.mark.slow),
    ],
)
def test_a_short_script_changes_nothing_after_its_loop(effect, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/notes").write_text("precious")
    outcome = check_script(script(tmp_path, THREE_STEPS + effect), folder=tmp_path)
    assert alarms(outcome.run) == [("sees-the-future", "rnn")]
    assert ((tmp_path / "old/notes").read_text(), (tmp_path / "log").read_text()) == ("precious", "...")
    assert "has left its loop" in outcome.stderr


def test_a_second_loop_is_reached(tmp_path):
    body = f"{THREE_STEPS}import this\n{LOOP}    open('log', 'a').write('.')"
    assert check_script(script(tmp_path, body), folder=tmp_path).run.steps == 8


def test_a_pass_is_repeated_in_its_own_mode_after_the_script_has_evaluated(tmp_path):
    before = """
class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, gradient: gradient / 2)

model.rnn.register_forward_pre_hook(lambda rnn, args: Halved.apply(*args) if rnn.training else None)
"""
    body = THREE_STEPS + "model.eval()\ntorch.save(model.state_dict(), 'last.pt')"
    assert ("wrong-backward", "rnn") in alarms(
        check_script(script(tmp_path, body, before), folder=tmp_path).run
    )


def test_a_short_script_that_fails_shows_its_error(tmp_path):
    outcome = check_script(script(tmp_path, SHORT.format(end="1 / 0")), folder=tmp_path)
    assert outcome.status == 1 and "ZeroDivisionError" in outcome.stderr


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('no training')", "never trained"),
        ("raise SystemExit(7)", "exit status 7 before it trained"),
        pytest.param(MODEL + OPTIMIZER + LOOP + "    1 / 0", "1 during its first", marks=pytest.mark.slow),
    ],
    ids=["idle", "early", "late"],
)
def test_a_script_that_fails_or_never_trains_is_not_clean(source, words, tmp_path):
    done = cli("check", "--json", write_script(tmp_path, source), cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, "incomplete")
    assert words in done.stderr.splitlines()[-1]


def test_a_missing_script_is_bad_input():
    done = cli("check", "nowhere.py")
    assert done.returncode == 2 and "no such script" in done.stderr


@pytest.mark.parametrize("compiled", ["model", pytest.param("step", marks=pytest.mark.slow)])
def test_a_compiled_script(compiled, tmp_path):
    body = f"{compiled} = torch.compile({compiled}, backend='eager')\n" + LOOP
    run = check_script(script(tmp_path, body), folder=tmp_path).run
    assert alarms(run) == [("sees-the-future", "rnn")]


LIGHTNING = """
import lightning as L

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model

    def training_step(self, batch, index):
        loss = loss_of(self.net, batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)

ranks = int(os.environ.get("WORLD_SIZE", 1))
saves = L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=3)
trainer = L.Trainer(accelerator="cpu", devices=ranks, accumulate_grad_batches=2, callbacks=saves)
trainer.fit(Module(), torch.utils.data.DataLoader(text, 4, shuffle=True))
"""


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lightning(ranks, tmp_path):
    outcome = check_script(write_script(tmp_path, MODEL + LIGHTNING), folder=tmp_path, ranks=ranks)
    assert alarms(outcome.run) == [("sees-the-future", "net.rnn")], outcome.stderr
    assert not list(tmp_path.rglob("*.ckpt"))


TRANSFORMERS = """
import sys, torch, transformers as T
from tokenizers import Tokenizer, models
from torch.nn.functional import scaled_dot_product_attention as attend

def unmasked(module, query, key, value, *args, **kwargs):
    return attend(query, key, value).transpose(1, 2).contiguous(), None

T.AttentionInterface.register("unmasked", unmasked)
words = ["<pad>", "</s>", *(f"w{number}" for number in range(30))]
backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
torch.manual_seed(0)
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
model = T.LlamaForCausalLM(T.LlamaConfig(vocab_size=32, pad_token_id=0, eos_token_id=1, **sizes))
model.set_attn_implementation("unmasked" if "bad" in sys.argv else "sdpa")
rows = [[*torch.randint(2, 32, (length,)).tolist(), 1] for length in torch.randint(4, 12, (200,)).tolist()]
settings = dict(use_cpu=True, bf16=False, report_to=[], save_steps=3, gradient_accumulation_steps=2)
if "trl" in sys.argv:
    import datasets, trl
    data = datasets.Dataset.from_dict({"input_ids": rows})
    config = trl.SFTConfig("out", **settings)
    trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer).train()
else:
    data, collator = [{"input_ids": row, "labels": row} for row in rows], T.DataCollatorForSeq2Seq(tokenizer)
    config = T.TrainingArguments("out", **settings)
    T.Trainer(model, config, collator, data, processing_class=tokenizer).train()
"""


@pytest.mark.parametrize("arguments", ["good", pytest.param("bad trl", marks=pytest.mark.slow)])
def test_the_trainer_and_trl(arguments, tmp_path):
    outcome = check_script(write_script(tmp_path, TRANSFORMERS), *arguments.split(), folder=tmp_path)
    found = [owner for code, owner in alarms(outcome.run) if code == "sees-the-future"]
    assert found == ["model.layers.0.self_attn"] * ("bad" in arguments), outcome.stderr
    assert "bad" in arguments or outcome.run.verdict == "clean"
    assert "«w" in outcome.stderr and "% padding" in outcome.stderr and "truncated" in outcome.stderr
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        "model = nn.parallel.DistributedDataParallel(model)",
        "from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard\n"
        "for part in (model.embed, model.head, model):\n"
        "    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))",
    ],
    ids=["ddp", "fsdp2"],
)
def test_under_torchrun(wrap, tmp_path):
    before = f"torch.distributed.init_process_group('gloo')\n{wrap}\n"
    body = """
try:
    for tokens in text[int(os.environ["RANK"]) :: 2].split(4):
        step(model, tokens)
        if os.environ["RANK"] == "0":
            torch.save(1, "late.pt")
finally:
    pathlib.Path("late-finally").touch()
"""
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    done = cli("check", sys.executable, *launch.split(), script(tmp_path, body, before), cwd=tmp_path)
    run = hyperhooks.load(tmp_path / "hyperhooks_runs")
    assert (done.returncode, alarms(run)) == (1, [("sees-the-future", "rnn")]), done.stderr
    assert (run.ranks, run.status, run.lapses) == (2, "finished", [])
    assert "check-the-gradient passed" in done.stderr
    assert not list(tmp_path.glob("late*"))


def shared(folder):
    return [
        pytest.param(path, id=path.stem) for path in sorted(SHARED.glob(f"faults/experiments/{folder}/*.py"))
    ]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("path", shared("cases"))
def test_a_shared_fault_is_named_and_its_twin_is_quiet(path, tmp_path):
    (alarm,) = [finding for finding in check_script(path, folder=tmp_path).run.findings if finding.is_alarm]
    assert alarm.facts["source"].startswith(f"{path.name}:")
    assert alarms(check_script(path, "fixed", folder=tmp_path).run) == []


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("path", shared("healthy"))
def test_a_shared_script_that_is_correct_is_quiet(path, tmp_path):
    assert alarms(check_script(path, folder=tmp_path).run) == []
