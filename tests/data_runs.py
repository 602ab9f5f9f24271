"""Tiny models, texts and loops for the tests of the data and loss checks."""

import json
import re
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import hyperhooks

VOCABULARY, WIDTH = 40, 16
FILL, START, STOP, PICTURE = 0, 1, 2, 3


def text(rows=6, length=12):
    return 4 + (torch.randint(36, (rows, 1)) + torch.randint(1, 4, (rows, length)).cumsum(1)) % 36


def padded(fill=FILL, end=None, left=False, tight=True):
    """Ids and their mask. A tight batch is as wide as its longest row."""
    width = int(torch.randint(11, 14, ())) if tight else 14
    lengths = torch.tensor([width if tight else 11, 4, 7, 9, 5, 6])[:, None]
    ids, mask = text(6, width), torch.arange(width) < lengths
    if end is not None:
        ids.scatter_(1, lengths - 1, end)
    ids = ids.masked_fill(~mask, fill)
    if left:
        order = (torch.arange(width) + lengths) % width
        ids, mask = ids.gather(1, order), mask.gather(1, order)
    return ids, mask.long()


class Decoder(nn.Module):
    """A language model with no config. `hidden` is True where a query may not see a key."""

    def __init__(self, mixer="fused", causal=True, padding_idx=None):
        super().__init__()
        self.mixer, self.causal = mixer, causal
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=padding_idx)
        if mixer == "module":
            self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        else:
            self.attention = (
                nn.GRU(WIDTH, WIDTH, batch_first=True) if mixer == "gru" else nn.Linear(WIDTH, WIDTH)
            )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, hidden=None):
        return self.head(self.mix(self.embed(tokens), hidden))

    def mix(self, x, hidden=None):
        rows, length = x.shape[:2]
        future = torch.ones(length, length, dtype=torch.bool).triu(1) & self.causal
        hidden = (future if hidden is None else future | hidden).expand(rows, length, length)
        if self.mixer == "gru":
            return x + self.attention(x)[0]
        if self.mixer == "module":
            return x + self.attention(x, x, x, attn_mask=hidden.repeat_interleave(2, 0))[0]
        if self.mixer == "fused":
            return x + F.scaled_dot_product_attention(self.attention(x), x, x, ~hidden)
        return x + (self.attention(x) @ x.mT / 4).masked_fill(hidden, -1e9).softmax(-1) @ x


def pretrained(kind, head="ForCausalLM", **settings):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": FILL, "bos_token_id": START, "eos_token_id": STOP}
    if kind == "T5":
        sizes = {"d_model": WIDTH, "d_ff": 16, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": FILL}
    config = getattr(transformers, f"{kind}Config")(vocab_size=VOCABULARY, **sizes, **{**ids, **settings})
    return getattr(transformers, kind + head)(config)


def llava():
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes),
        image_token_index=PICTURE,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def token_loss(scores, targets, **options):
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten(), **options)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


def watch(run, optimizer=None):
    """Run `run` under the default hooks. Naming the optimizer spares a search for it."""
    with (
        tempfile.TemporaryDirectory() as folder,
        hyperhooks.attach(None, optimizer, dir=folder) as attachment,
    ):
        run()
    assert not [check for check in attachment.checks if re.search("failed \\(|hyperhooks uses", check.reason)]
    return attachment


def train(model, loss_of, batches=range(5)):
    """`loss_of(model, batch)` gives each step's loss."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)

    def run():
        for batch in batches:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()

    return watch(run, optimizer)


def expect(attachment, code=None, *culprits):
    """Exactly this alarm, which names the culprits; with no code, none."""
    alarms = [finding for finding in attachment.findings if finding.is_alarm]
    assert [finding.code for finding in alarms] == ([code] if code else []), "\n".join(map(str, alarms))
    for culprit in culprits:
        assert culprit in json.dumps(alarms[0].to_json()), str(alarms[0])


def status_of(attachment, name):
    return next(check for check in attachment.checks if check.name == name)
