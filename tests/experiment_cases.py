"""Small trainings for the experiments: faults, each with a healthy twin, and odd ones that are correct.

A case takes `bad` and gives the arguments of `hyperhooks.check`. The comment `# here` marks the faulty line.
"""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

FAULTS, CORRECT = {}, {}
B, T, V, D = 6, 10, 20, 16


def fault(code):
    return lambda case: FAULTS.setdefault(case.__name__, (code, case))[1]


def correct(case):
    return CORRECT.setdefault(case.__name__, case)


class Net(nn.Module):
    """A model from a function and its parts."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.compute(self, *args, **kwargs)


def lm(compute, width=D, **parts):
    return Net(compute, embed=nn.Embedding(V, D), head=nn.Linear(width, V), **parts)


def text(rows=B, length=T):
    return torch.randint(1, V, (rows, length))


def padded_text(left=False, garbage=False):
    lengths = torch.tensor([T, 3, 7, 5, 4, 8])
    mask = torch.arange(T) < lengths[:, None]
    mask = mask.flip(1) if left else mask
    return text() if garbage else text() * mask, mask, lengths


def labels(rows=B):
    return torch.randint(3, (rows,))


def encoder(**options):
    return nn.TransformerEncoderLayer(D, 2, 32, **{"batch_first": True, **options})


def next_token(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def classify(model, batch):
    return F.cross_entropy(model(*batch[:-1]), batch[-1])


def regress(model, batch):
    return F.mse_loss(model(*batch[:-1]), batch[-1])


def endless(make):
    return (make() for _ in itertools.count())


def attend(model, x, hidden):
    q, k, v = model.qkv(x).chunk(3, -1)
    scores = q @ k.transpose(1, 2) / 4  # here
    return x + scores.masked_fill(hidden, -1e9).softmax(-1) @ v  # here


def later(length, offset=1):
    return torch.ones(length, length, dtype=torch.bool).triu(offset)


# The future


@fault("sees-the-future")
def mask_is_off_by_one_in_the_second_block(bad):
    def block(offset):
        return Net(lambda m, x: attend(m, x, later(x.shape[1], offset)), qkv=nn.Linear(D, 3 * D))

    model = lm(lambda m, x: m.head(m.second(m.first(m.embed(x)))), first=block(1), second=block(1 + bad))
    return model, text(), next_token


@fault("sees-the-future")
def loss_inside_with_padded_labels(bad):
    def compute(m, input_ids, labels):
        x = F.pad(m.embed(input_ids).transpose(1, 2), (1, 1) if bad else (2, 0))
        logits = m.head(m.conv(x).transpose(1, 2))  # here
        targets = F.pad(labels, (0, 1), value=-100)[:, 1:]
        return {"loss": F.cross_entropy(logits.reshape(-1, V), targets.reshape(-1))}

    ids = text()
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(T) < 3, -100)}
    return lm(compute, conv=nn.Conv1d(D, D, 3)), batch, lambda model, batch: model(**batch)["loss"]


@fault("sees-the-future")
def time_major_encoder_without_a_mask(bad):
    def compute(m, x):
        return m.head(m.layer(m.embed(x), src_mask=None if bad else later(len(x))))  # here

    stream = text(T, B)
    batch = stream[:-1], stream[1:].reshape(-1)
    model = lm(compute, layer=encoder(batch_first=False))
    return model, batch, lambda model, batch: nn.CrossEntropyLoss()(model(batch[0]).view(-1, V), batch[1])


@fault("sees-the-future")
def series_is_centred_over_time(bad):
    def compute(m, x):
        x = x - (x.mean(1, keepdim=True) if bad else x[:, :1])  # here
        return m.head(m.gru(x)[0])

    series = torch.randn(B, T, 3).cumsum(1)
    model = Net(compute, gru=nn.GRU(3, D, batch_first=True), head=nn.Linear(D, 3))
    return model, series, lambda model, x: (model(x[:, :-1]) - x[:, 1:]).square().mean()


@fault("sees-the-future")
def waveform_convolution_is_centred(bad):
    def compute(m, x):
        return m.out(m.conv(F.pad(x, (2, 2) if bad else (4, 0))).relu())  # here

    model = Net(compute, conv=nn.Conv1d(1, 8, 5), out=nn.Conv1d(8, 1, 1))
    return model, torch.randn(B, 1, 24), lambda model, x: F.l1_loss(model(x[..., :-1]), x[..., 1:])


@fault("sees-the-future")
def one_feature_is_forecast(bad):
    def compute(m, x):
        return m.head(m.lstm(x)[0]).squeeze(-1)  # here

    model = Net(
        compute, lstm=nn.LSTM(4, 8, batch_first=True, bidirectional=bad), head=nn.Linear(8 + 8 * bad, 1)
    )
    x = torch.randn(B, T, 4)
    return model, (x[:, :-1], x[:, 1:, 2]), regress


@fault("sees-the-future")
def picked_tokens_are_scored_by_hand(bad):
    def loss(model, tokens):
        chosen = torch.rand(B, T - 1) < 0.7
        scores, targets = model(tokens)[:, :-1][chosen], tokens[:, 1:][chosen]
        return -scores.log_softmax(-1).gather(1, targets[:, None]).mean()

    def compute(m, x):
        x = m.embed(x).transpose(1, 2)
        return m.head((m.norm(x) if bad else x).transpose(1, 2))  # here

    return lm(compute, norm=nn.GroupNorm(2, D)), text(), loss


@fault("sees-the-future")
def translation_decoder_is_not_masked(bad):
    def compute(m, source, target):
        mask = None if bad else later(target.shape[1])
        return m.head(m.decoder(m.embed(target), m.embed(source), tgt_mask=mask))  # here

    def loss(model, batch):
        return F.cross_entropy(model(batch[0], batch[1][:, :-1]).transpose(1, 2), batch[1][:, 1:])

    return lm(compute, decoder=nn.TransformerDecoderLayer(D, 2, 32, batch_first=True)), (text(), text()), loss


@fault("sees-the-future")
def characters_come_one_hot(bad):
    def compute(m, x):
        return m.head(m.gru(x)[0])  # here

    def loss(model, x):
        return F.cross_entropy(model(F.one_hot(x[:, :-1], V).float()).transpose(1, 2), x[:, 1:])

    gru = nn.GRU(V, 8, batch_first=True, bidirectional=bad)
    return Net(compute, gru=gru, head=nn.Linear(8 + 8 * bad, V)), text(), loss


@correct
def text_autoencoder_with_a_causal_decoder():
    def compute(m, tokens):
        code = m.reader(m.embed(tokens))[1]
        return m.head(m.writer(m.embed(tokens[:, :-1]), code + torch.randn_like(code))[0])

    model = lm(compute, reader=nn.GRU(D, D, batch_first=True), writer=nn.GRU(D, D, batch_first=True))
    return model, text(), lambda model, x: F.cross_entropy(model(x).flatten(0, 1), x[:, 1:].flatten())


@correct
def prefix_is_read_in_both_directions():
    def compute(m, x):
        return m.head(attend(m, m.embed(x), later(T - 1) & (torch.arange(T - 1) >= 4)))

    def loss(model, x):
        targets = x[:, 1:].masked_fill(torch.arange(T - 1) < 3, -100)
        return F.cross_entropy(model(x[:, :-1]).transpose(1, 2), targets)

    return lm(compute, qkv=nn.Linear(D, 3 * D)), text(), loss


@correct
def causal_convolution_by_fft():
    def compute(m, x):
        x = m.embed(x)
        product = torch.fft.rfft(x, 2 * T, dim=1) * torch.fft.rfft(m.kernel, 2 * T, dim=0)
        return m.head(torch.fft.irfft(product, 2 * T, dim=1)[:, : T - 1])

    return lm(compute, kernel=nn.Parameter(torch.randn(T, D))), text(), next_token


@correct
def left_padded_language_model():
    def compute(m, x, mask):
        return m.head(attend(m, m.embed(x), later(T) | ~mask[:, None]))

    def loss(model, batch):
        ids, mask = batch
        targets = ids.masked_fill(~mask, -100)[:, 1:]
        return F.cross_entropy(model(ids, mask)[:, :-1].flatten(0, 1), targets.flatten())

    return lm(compute, qkv=nn.Linear(D, 3 * D)), padded_text(left=True)[:2], loss


@correct
def experts_with_a_capacity():
    def compute(m, x):
        flat = m.embed(x).flatten(0, 1)
        gate, choice = m.router(flat).softmax(1).max(1)
        chosen = F.one_hot(choice, 2)
        fits = (chosen.cumsum(0) * chosen).sum(1) <= 15
        return m.head(flat + (gate * fits)[:, None] * m.expert(flat)).view(*x.shape, V)

    return lm(compute, router=nn.Linear(D, 2), expert=nn.Linear(D, D)), text(), next_token


@correct
def forecast_of_the_next_window():
    model = Net(lambda m, x: m.mix(x.transpose(1, 2)).transpose(1, 2), mix=nn.Linear(12, 12))
    x = torch.randn(B, 20, 3)
    return model, (x[:, :12], x[:, 8:]), regress


# Padding


@fault("padding-changes-output")
def last_state_is_taken_after_the_padding(bad):
    def compute(m, x, lengths):
        states = m.gru(m.embed(x))[0]
        return m.head(states[:, -1] if bad else states[torch.arange(B), lengths - 1])  # here

    ids, _, lengths = padded_text()
    return lm(compute, gru=nn.GRU(D, D, batch_first=True)), (ids, lengths, labels()), classify


@fault("padding-changes-output")
def frames_are_not_packed(bad):
    def compute(m, x, lengths):
        if bad:
            return m.head(m.lstm(x)[0])  # here
        packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
        return m.head(pad_packed_sequence(m.lstm(packed)[0])[0])

    def loss(model, batch):
        return F.cross_entropy(model(*batch[:2]).flatten(0, 1), batch[2].flatten())

    _, mask, lengths = padded_text()
    batch = (
        torch.randn(T, B, 4) * mask.T[..., None],
        lengths,
        torch.randint(3, (T, B)).masked_fill(~mask.T, -100),
    )
    return Net(compute, lstm=nn.LSTM(4, 8, bidirectional=True), head=nn.Linear(16, 3)), batch, loss


@fault("padding-changes-output")
def zero_embeddings_dilute_the_mean(bad):
    def compute(m, batch):
        x = m.embed(batch["ids"])
        return m.head(x.mean(1) if bad else x.sum(1) / batch["lengths"][:, None])  # here

    ids, _, lengths = padded_text()
    model = Net(compute, embed=nn.Embedding(V, D, padding_idx=0), head=nn.Linear(D, 3))
    return model, ({"ids": ids, "lengths": lengths}, labels()), classify


@fault("padding-changes-output")
def mask_hides_queries_in_place_of_keys(bad):
    def compute(m, x):
        is_pad = x == 0
        return m.head(attend(m, m.embed(x), is_pad[:, :, None] if bad else is_pad[:, None])[:, 0])

    return lm(compute, qkv=nn.Linear(D, 3 * D)), (padded_text()[0], labels()), classify


@fault("padding-changes-output")
def masked_positions_hold_anything(bad):
    def compute(m, x, mask):
        x = m.layer(m.embed(x), src_key_padding_mask=None if bad else ~mask)  # here
        return m.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    return lm(compute, layer=encoder()), (*padded_text(garbage=True)[:2], labels()), classify


@fault("padding-changes-output")
def maximum_after_a_convolution(bad):
    def compute(m, x, mask):
        x = m.conv(m.embed(x).transpose(1, 2))
        return m.head((x if bad else x.masked_fill(~mask[:, None], -1e9)).amax(2))  # here

    parts = {"embed": nn.Embedding(V, D, padding_idx=0), "conv": nn.Conv1d(D, D, 3, padding=1)}
    return Net(compute, head=nn.Linear(D, 3), **parts), (*padded_text()[:2], labels()), classify


@fault("padding-changes-output")
def points_are_pooled_with_their_filler(bad):
    def compute(m, points, is_pad):
        x = m.lift(points)
        weights = m.score(x).squeeze(-1)
        weights = (weights if bad else weights.masked_fill(is_pad, -torch.inf)).softmax(1)  # here
        return m.head((weights[..., None] * x).sum(1))

    mask = padded_text()[1]
    model = Net(compute, lift=nn.Linear(3, D), score=nn.Linear(D, 1), head=nn.Linear(D, 1))
    return model, (torch.randn(B, T, 3) * mask[..., None], ~mask, torch.randn(B, 1)), regress


@fault("padding-changes-output")
def masked_sum_is_divided_by_the_width(bad):
    def compute(m, x, mask):
        x = m.embed(x) * mask[..., None]
        return m.head(x.mean(1) if bad else x.sum(1) / mask.sum(1, keepdim=True))  # here

    return lm(compute), (*padded_text()[:2], labels()), classify


@fault("padding-changes-output")
def no_mask_is_made_at_all(bad):
    def compute(m, x):
        return m.head(m.layer(m.embed(x), src_key_padding_mask=None if bad else x == 0)[:, 0])  # here

    return lm(compute, layer=encoder()), (padded_text()[0], labels()), classify


@correct
def convolution_takes_rows_of_one_length():
    model = lm(lambda m, x: m.head(m.conv(m.embed(x).transpose(1, 2)).amax(2)), conv=nn.Conv1d(D, D, 3))
    return model, (padded_text()[0], labels()), classify


@correct
def soft_prompt_comes_before_padded_rows():
    def compute(m, x, mask):
        x = torch.cat([m.prompt.expand(B, 2, D), m.embed(x)], 1)
        return m.head(m.layer(x, src_key_padding_mask=F.pad(~mask, (2, 0)))).transpose(1, 2)

    ids, mask, _ = padded_text()
    model = lm(compute, prompt=nn.Parameter(torch.randn(1, 2, D)), layer=encoder())
    return model, (ids, mask, F.pad(ids.masked_fill(~mask, -100), (2, 0), value=-100)), classify


@correct
def segments_look_like_a_mask():
    def compute(m, x, segments):
        return m.head(m.layer(m.embed(x) + m.segment(segments))[:, 0])

    model = lm(compute, layer=encoder(), segment=nn.Embedding(2, D))
    return model, (text(), (~padded_text()[1]).long(), labels()), classify


@correct
def mask_is_made_from_float_frames():
    def compute(m, x):
        is_pad = (x == 0).all(-1)
        return m.head(m.layer(m.lift(x), src_key_padding_mask=is_pad)[:, 0])

    model = Net(compute, lift=nn.Linear(4, D), layer=encoder(), head=nn.Linear(D, 3))
    return model, (torch.randn(B, T, 4) * padded_text()[1][..., None], labels()), classify


# Other samples


@fault("samples-mixed")
def attention_runs_over_the_batch(bad):
    def compute(m, x):
        return m.head(m.layer(x).mean(1))  # here

    model = Net(compute, layer=encoder(batch_first=not bad), head=nn.Linear(D, 3))
    return model, (torch.randn(B, T, D), labels()), classify


@fault("samples-mixed")
def tagger_recurs_over_a_loaders_rows(bad):
    def compute(m, x):
        return m.head(m.lstm(m.embed(x))[0]).transpose(1, 2)  # here

    loader = DataLoader(TensorDataset(text(24), text(24)), batch_size=B)
    return lm(compute, lstm=nn.LSTM(D, D, batch_first=not bad)), loader, classify


@fault("samples-mixed")
def heads_are_merged_in_the_wrong_order(bad):
    def compute(m, x):
        heads = torch.stack([m.left(x), m.right(x)])
        merged = (heads if bad else heads.transpose(0, 1)).reshape(len(x), -1)  # here
        return m.head(merged.tanh())

    model = Net(compute, left=nn.Linear(5, 8), right=nn.Linear(5, 8), head=nn.Linear(16, 3))
    return model, (torch.randn(B, 5), labels()), classify


@fault("samples-mixed")
def gate_is_a_softmax_over_the_batch(bad):
    def compute(m, images):
        x = m.conv(images).mean((2, 3))
        return m.head(x * m.gate(x).softmax(0 if bad else 1))  # here

    model = Net(compute, conv=nn.Conv2d(3, 8, 3), gate=nn.Linear(8, 8), head=nn.Linear(8, 3))
    return model, (torch.randn(B, 3, 6, 6), labels()), classify


@fault("samples-mixed")
def logits_are_viewed_as_batch_major(bad):
    def compute(m, x):
        logits = m.head(m.gru(m.embed(x.T))[0])
        return logits.view(*x.shape, V) if bad else logits.transpose(0, 1)  # here

    return lm(compute, gru=nn.GRU(D, D)), text(), next_token


@fault("samples-mixed")
def final_states_are_viewed_by_sample(bad):
    def compute(m, x):
        states = m.gru(m.embed(x))[1]
        return m.head(states.view(len(x), -1) if bad else torch.cat([*states], 1))  # here

    gru = nn.GRU(D, 8, batch_first=True, bidirectional=True)
    return lm(compute, gru=gru), (text(), labels()), classify


@fault("samples-mixed")
def sort_by_length_is_not_undone(bad):
    def compute(m, x, lengths):
        order = lengths.argsort(descending=True)
        x = m.embed(x[order])  # here
        states = m.gru(pack_padded_sequence(x, lengths[order].cpu(), batch_first=True))[1][0]
        return m.head(states if bad else states[order.argsort()])

    ids, _, lengths = padded_text()
    return lm(compute, gru=nn.GRU(D, D)), (ids.roll(1, 0), lengths.roll(1), labels()), classify


@fault("samples-mixed")
def channels_are_squeezed_over_the_batch(bad):
    def compute(m, images):
        x = m.conv(images)
        gate = m.gate(x.mean((0, 2, 3) if bad else (2, 3))).sigmoid()  # here
        return m.head(x.amax((2, 3)) * gate)

    model = Net(compute, conv=nn.Conv2d(3, 8, 3), gate=nn.Linear(8, 8), head=nn.Linear(8, 3))
    return model, (torch.randn(B, 3, 5, 5), labels()), classify


@fault("samples-mixed")
def last_softmax_is_over_the_batch(bad):
    def compute(m, x):
        return m.head(x).log_softmax(0 if bad else 1)  # here

    model = Net(compute, head=nn.Linear(5, 3))
    return model, (torch.randn(B, 5), labels()), lambda model, batch: F.nll_loss(model(batch[0]), batch[1])


@fault("samples-mixed")
def condition_is_tiled_over_the_frames(bad):
    def compute(m, x, condition):
        condition = condition.repeat(T, 1) if bad else condition.repeat_interleave(T, 0)
        return m.head(torch.cat([x.flatten(0, 1), condition], 1)).view(B, T).mean(1)  # here

    model = Net(compute, head=nn.Linear(7, 1))
    return model, (torch.randn(B, T, 4), torch.randn(B, 3), torch.randn(B)), regress


@correct
def batch_is_one_ranked_list():
    model = Net(lambda m, x: m.head(x).softmax(0), head=nn.Linear(5, 1))
    return model, (torch.randn(B, 5), torch.randn(B, 1).softmax(0)), regress


@correct
def pairs_are_normalised_both_ways():
    def compute(m, x, y):
        scores = m.left(x) @ m.right(y).T
        return scores * scores.softmax(0)

    model = Net(compute, left=nn.Linear(5, D), right=nn.Linear(5, D))
    return model, (torch.randn(B, 5), torch.randn(B, 5), torch.arange(B)), classify


@correct
def batch_is_standardised_by_hand():
    def compute(m, images):
        x = m.conv(images).flatten(1)
        return m.head((x - x.mean(0)) / x.std(0))

    return (
        Net(compute, conv=nn.Conv2d(1, 2, 3), head=nn.Linear(8, 3)),
        (torch.randn(B, 1, 4, 4), labels()),
        classify,
    )


@correct
def episodes_have_prototypes():
    def loss(model, x):
        codes = model(x).view(4, 5, -1)
        distances = torch.cdist(codes[:, 2:].flatten(0, 1), codes[:, :2].mean(1))
        return F.cross_entropy(-distances, torch.arange(4).repeat_interleave(3))

    return nn.Sequential(nn.Linear(5, D), nn.ReLU(), nn.Linear(D, 20)), torch.randn(20, 5), loss


@correct
def layers_score_every_pair():
    def compute(m, x):
        x = m.first(x)
        return m.head((x[:, None] * x).relu()).squeeze(-1)

    model = Net(compute, first=nn.Linear(5, D), head=nn.Linear(D, 1))
    return model, (torch.randn(B, 5), torch.randn(B, B)), regress


@correct
def contrastive_towers():
    def compute(m, images, words):
        a, b = F.normalize(m.left(images)), F.normalize(m.embed(words).mean(1))
        return m.scale.exp() * a @ b.T

    model = Net(compute, left=nn.Linear(5, D), embed=nn.Embedding(V, D), scale=nn.Parameter(torch.ones(())))
    return model, (torch.randn(B, 5), text(), torch.arange(B)), classify


@correct
def messages_along_edges():
    def compute(m, x, edges):
        x = m.first(x)
        return m.head(torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]).relu())

    model = Net(compute, first=nn.Linear(5, D), head=nn.Linear(D, 3))
    return model, (torch.randn(12, 5), torch.randint(12, (2, 60)), labels(12)), classify


@correct
def one_sentence_without_a_batch_axis():
    return (
        lm(lambda m, x: m.head(m.lstm(m.embed(x)[:, None])[0][:, 0]), lstm=nn.LSTM(D, D)),
        (text()[0], text()[0]),
        classify,
    )


@correct
def spread_of_the_batch_is_a_feature():
    def compute(m, x):
        x = m.conv(x).flatten(1)
        return m.head(torch.cat([x, x.std(0).mean().expand(len(x), 1)], 1))

    return (
        Net(compute, conv=nn.Conv2d(1, 2, 3), head=nn.Linear(9, 3)),
        (torch.randn(B, 1, 4, 4), labels()),
        classify,
    )


@correct
def frames_are_folded_into_the_batch():
    def compute(m, video):
        frames = m.conv(video.flatten(0, 1)).mean((2, 3)).view(len(video), -1, D)
        return m.head(m.layer(frames).mean(1))

    model = Net(compute, conv=nn.Conv2d(1, D, 3), layer=encoder(), head=nn.Linear(D, 3))
    return model, (torch.randn(B, B, 1, 4, 4), labels()), classify


@correct
def hardest_negatives_are_mined():
    def loss(model, batch):
        distances = torch.cdist(*[model(batch[0])] * 2)
        same = batch[1][:, None] == batch[1]
        return ((distances * same).amax(1) - distances.masked_fill(same, 99).amin(1) + 1).relu().mean()

    return nn.Sequential(nn.Linear(5, D), nn.Tanh(), nn.Linear(D, 4)), (torch.randn(12, 5), labels(12)), loss


# Inputs


class Denoiser(nn.Module):
    def __init__(self, uses_time):
        super().__init__()
        self.uses_time, self.body, self.time = uses_time, nn.Linear(5, 5), nn.Linear(1, 5)

    def forward(self, x, time):
        return self.body(x + self.time(time) if self.uses_time else x)


@fault("input-ignored")
def time_is_never_read(bad):
    def loss(model, batch):
        return F.mse_loss(model(batch[0], batch[1]), batch[2])  # here

    return Denoiser(not bad), (torch.randn(B, 5), torch.rand(B, 1), torch.randn(B, 5)), loss


@fault("input-ignored")
def sum_with_the_condition_is_dropped(bad):
    def compute(m, batch):
        x = m.first(batch["x"])
        joined = x.add(m.embed(batch["kind"]))  # here
        return m.head(x if bad else joined)

    batch = {"x": torch.randn(B, 5), "kind": torch.arange(B), "row": torch.arange(B) + 50}
    return lm(compute, first=nn.Linear(5, D)), (batch, labels()), classify


@fault("input-ignored")
def time_only_makes_the_noisy_input(bad):
    def loss(model, x):
        time, noise = torch.randint(1000, (B,)), torch.randn(B, 5)
        noisy = x + noise * time[:, None] / 1000
        return F.mse_loss(model(noisy, time), noise)  # here

    return Conditional(not bad), torch.randn(B, 5), loss


class Conditional(nn.Module):
    def __init__(self, uses_it):
        super().__init__()
        self.uses_it, self.body, self.embed = uses_it, nn.Linear(5, 5), nn.Embedding(1000, 5)

    def forward(self, x, number):
        return self.body(x + self.embed(number) if self.uses_it else x)


@fault("input-ignored")
def class_is_never_read(bad):
    def loss(model, batch):
        return F.mse_loss(model(batch[0], batch[1]), batch[2])  # here

    return Conditional(not bad), (torch.randn(B, 5), torch.arange(B) % 3, torch.randn(B, 5)), loss


@correct
def rows_are_passed_with_their_numbers():
    def loss(model, data):
        rows = torch.randperm(100)[:B]
        return F.mse_loss(model(data[0][rows], rows), data[1][rows])

    return Conditional(False), torch.randn(2, 100, 5), loss


@correct
def labels_are_passed_beside_their_shifted_copy():
    class Model(nn.Embedding):
        def forward(self, ids, labels, shifted):
            return F.cross_entropy(super().forward(ids).transpose(1, 2), shifted)

    def loss(model, ids):
        labels = ids.clone()
        return model(ids, labels, F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous())

    return Model(V, V), text(), loss


@dataclass
class Example:
    x: torch.Tensor
    weight_in_report: torch.Tensor


@correct
def batch_object_holds_notes_too():
    model = Net(lambda m, batch: m.head(batch.x), head=nn.Linear(5, 3))
    return model, (Example(torch.randn(B, 5), torch.rand(B)), labels()), classify


# Accumulation


def ragged():
    for length in itertools.cycle((3, 9)):
        yield text(), torch.arange(T).expand(B, T) < length


@fault("loss-depends-on-split")
def mean_inside_the_model(bad):
    def compute(m, x, mask):
        scores, targets = m.head(m.embed(x)).flatten(0, 1), x.flip(0).masked_fill(~mask, -100).flatten()
        return F.cross_entropy(scores, targets, reduction="mean" if bad else "sum")  # here

    return lm(compute), ragged(), lambda model, batch: model(*batch) / 2, {"accumulate": 2}


@fault("loss-depends-on-split")
def masked_mean_by_hand(bad):
    def loss(model, batch):
        x, mask = batch
        errors = (model(x).squeeze(-1) - torch.randn(B, T)).square() * mask
        mean = errors.sum() / mask.sum().item() if bad else (errors.sum(1) / mask.sum(1)).mean()  # here
        return mean / 2

    return nn.Sequential(nn.Embedding(V, D), nn.Linear(D, 1)), ragged(), loss, {"accumulate": 2}


@fault("loss-depends-on-split")
def classes_have_weights(bad):
    def loss(model, batch):
        weights, reduction = torch.tensor([1.0, 1.0, 5.0]), "mean" if bad else "sum"
        return F.cross_entropy(model(batch[0]), batch[1], weights, reduction=reduction) / 2  # here

    batches = ((torch.randn(B, 5), torch.arange(B) % classes) for classes in itertools.cycle((2, 3)))
    return nn.Linear(5, 3), batches, loss, {"accumulate": 2}


@fault("loss-depends-on-split")
def uneven_chunks(bad):
    def loss(model, batch):
        mean = F.mse_loss(model(batch[0]), batch[1])  # here
        return mean / 3 if bad else mean * len(batch[0]) / 20

    batches = ((torch.randn(rows, 5), torch.randn(rows, 1)) for rows in itertools.cycle((9, 9, 2)))
    return nn.Linear(5, 1), batches, loss, {"accumulate": 3}


@fault("loss-depends-on-split")
def negated_means_are_added_up(bad):
    def loss(model, batch):
        return -model(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean() / (1 if bad else 4)  # here

    return nn.Linear(5, 3), endless(lambda: (torch.randn(B, 5), labels())), loss, {"accumulate": 4}


@fault("loss-depends-on-split")
def means_are_added_up(bad):
    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1]) / (1 if bad else 4)  # here

    return nn.Linear(5, 1), endless(lambda: (torch.randn(B, 5), torch.randn(B, 1))), loss, {"accumulate": 4}


@correct
def tasks_with_heads_of_their_own_are_added_up():
    model = Net(lambda m, x, task: m.heads[task](x), heads=nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)]))
    tasks = itertools.cycle([(0, 4), (1, 12)])
    return (
        model,
        ((torch.randn(rows, 5), task, labels(rows)) for task, rows in tasks),
        classify,
        {"accumulate": 2},
    )


# Gradients


def function(forward, backward):
    class Written(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Written.apply


def around(apply):
    def compute(m, x):
        return m.head(apply(m.first(x)))  # here

    return Net(compute, first=nn.Linear(5, D), head=nn.Linear(D, 3)), (torch.randn(B, 5), labels()), classify


@fault("wrong-backward")
def softmax_backward_is_only_the_diagonal(bad):
    def backward(grad, x):
        y = x.softmax(1)
        return grad * y * (1 - y) if bad else y * (grad - (grad * y).sum(1, keepdim=True))

    return around(function(lambda x: x.softmax(1), backward))


@fault("wrong-backward")
def shrinkage_backward_has_the_wrong_side(bad):
    shrink = function(
        lambda x: x.sign() * (x.abs() - 0.3).relu(), lambda g, x: g * ((x if bad else x.abs()) > 0.3)
    )
    return around(shrink)


@fault("wrong-backward")
def weight_gradient_is_transposed(bad):
    product = function(lambda x, w: x @ w, lambda g, x, w: (g @ w.T, g.T @ x if bad else x.T @ g))

    def compute(m, x):
        return m.head(product(x, m.weight))  # here

    model = Net(compute, weight=nn.Parameter(torch.randn(5, 5)), head=nn.Linear(5, 3))
    return model, (torch.randn(B, 5), labels()), classify


@fault("wrong-backward")
def loss_in_the_loop_forgets_its_mean(bad):
    squares = function(lambda d: d.square().mean(), lambda g, d: 2 * g * d / (1 if bad else d.numel()))

    def loss(model, batch):
        return squares(model(batch[0]) - batch[1])  # here

    return nn.Linear(5, 2), (torch.randn(B, 5), torch.randn(B, 2)), loss


@fault("wrong-backward")
def checkpoint_draws_another_mask(bad):
    def compute(m, x):
        def block(x):
            return F.dropout(x, 0.5, m.training).tanh()  # here

        x = checkpoint(block, m.first(x), use_reentrant=False, preserve_rng_state=not bad)
        return m.head(x)

    return Net(compute, first=nn.Linear(5, D), head=nn.Linear(D, 3)), (torch.randn(B, 5), labels()), classify


@torch.library.custom_op("experiment_cases::cube", mutates_args=())
def cube(x: torch.Tensor, factor: int) -> torch.Tensor:
    return x**3


def _keep_inputs(ctx, inputs, output):
    ctx.x, ctx.factor = inputs


cube.register_autograd(lambda ctx, grad: (grad * ctx.factor * ctx.x**2, None), setup_context=_keep_inputs)


@fault("wrong-backward")
def custom_operator_has_the_wrong_factor(bad):
    return around(lambda x: cube(x, 2 if bad else 3))  # here


@correct
def gradient_is_reversed():
    return around(function(lambda x: x.view_as(x), lambda g, x: -0.3 * g))


@correct
def spikes_have_a_surrogate():
    return around(function(lambda x: (x > 0).float(), lambda g, x: g / (1 + 5 * x.abs()) ** 2))


@correct
def quantised_with_a_moving_scale():
    return around(function(lambda x: (x / x.abs().amax() * 7).round() * x.abs().amax() / 7, lambda g, x: g))


@correct
def clamp_lets_the_gradient_through():
    return around(function(lambda x: x.clamp(-0.3, 0.3), lambda g, x: g))


@correct
def maximum_has_ties():
    return lm(lambda m, x: m.head(m.embed(x).max(1).values)), (text() % 4, labels()), classify


@correct
def rounding_by_detach():
    return around(lambda x: x + (x.round() - x).detach())


@correct
def hook_scales_the_gradient():
    def scaled(x):
        if x.requires_grad:
            x.register_hook(lambda grad: grad / 2)
        return x

    return around(scaled)


@correct
def auxiliary_loss_is_stored_on_the_model():
    def compute(m, x):
        x = m.first(x)
        m.penalty = x.square().mean()
        return m.head(x)

    model = Net(compute, first=nn.Linear(5, D), head=nn.Linear(D, 3))
    return (
        model,
        endless(lambda: (torch.randn(B, 5), labels())),
        lambda m, batch: classify(m, batch) + m.penalty,
    )


@correct
def equation_is_a_penalty_on_derivatives():
    def loss(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - x.cos()).square().mean()

    return nn.Sequential(nn.Linear(1, D), nn.Tanh(), nn.Linear(D, 1)), torch.randn(B, 1), loss


# State


def remembering(forgets):
    def compute(m, x):
        states, hidden = m.gru(m.embed(x), None if forgets else m.hidden)  # here
        m.hidden = hidden.detach()
        return m.head(states)

    return lm(compute, gru=nn.GRU(D, D, batch_first=True), hidden=None)


@fault("state-leaks-between-calls")
def hidden_state_meets_fresh_batches(bad):
    return remembering(not bad), endless(text), next_token


@fault("state-leaks-between-calls")
def membrane_is_not_reset(bad):
    def compute(m, x):
        m.potential = 0.5 * m.potential + m.first(x)  # here
        result, m.potential = m.head(m.potential), m.potential.detach()
        return result

    def loss(model, batch):
        if not bad:
            model.potential = 0.0
        return classify(model, batch)

    loader = DataLoader(TensorDataset(torch.randn(24, 5), labels(24)), batch_size=B, shuffle=True)
    return Net(compute, first=nn.Linear(5, D), head=nn.Linear(D, 3), potential=0.0), loader, loss


@fault("state-leaks-between-calls")
def loop_hands_the_state_on(bad):
    def compute(m, x, hidden):
        states, hidden = m.gru(x, hidden)  # here
        return m.head(states[:, -1]), hidden

    def loss(model, rows):
        scores, hidden = model(data[rows], carried[0].detach() if bad else torch.zeros(1, B, D))
        carried[0] = hidden
        return F.cross_entropy(scores, classes[rows])

    data, classes, carried = torch.randn(60, T, 4), labels(60), [torch.zeros(1, B, D)]
    model = Net(compute, gru=nn.GRU(4, D, batch_first=True), head=nn.Linear(D, 3))
    return model, iter(torch.randperm(60).split(B)), loss


@correct
def streams_go_on():
    stream = text(B, 41)
    return remembering(False), (stream[:, start : start + T] for start in range(0, 30, T - 1)), next_token


@fault("state-not-saved")
def running_scale_is_not_persistent(bad):
    def compute(m, x):
        if m.training:
            m.scale.lerp_(x.std(0), 0.3)
        return m.head(x / m.scale)  # here

    model = Net(compute, head=nn.Linear(5, 3))
    model.register_buffer("scale", torch.ones(5), persistent=not bad)
    return model, endless(lambda: (3 * torch.randn(B, 5), labels())), classify


@fault("state-not-saved")
def loop_centres_by_an_attribute(bad):
    def loss(model, batch):
        with torch.no_grad():
            model.centre.lerp_(batch[0].mean(0), 0.3)
        return F.cross_entropy(model(batch[0] - model.centre), batch[1])  # here

    model = nn.Linear(5, 3)
    (model.__setattr__ if bad else model.register_buffer)("centre", torch.zeros(5))
    return model, endless(lambda: (torch.randn(B, 5) + 3, labels())), loss


@correct
def condition_is_set_on_the_model():
    def loss(model, batch):
        model.condition = batch[1]
        return F.cross_entropy(model(batch[0], fixed), batch[2])

    fixed = torch.randn(B, 5)
    model = Net(
        lambda m, x, more: m.head(x + m.condition + more.float()), head=nn.Linear(5, 3), condition=None
    )
    return model, endless(lambda: (torch.randn(B, 5), torch.randn(B, 5), labels())), loss


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.temperature = nn.Linear(5, 3), 4.0

    def forward(self, x):
        self.temperature *= 0.9 if self.training else 1
        return self.head(x) / self.temperature  # here


class SavedAnnealed(Annealed):
    def get_extra_state(self):
        return self.temperature

    def set_extra_state(self, state):
        self.temperature = state


@fault("state-not-saved")
def temperature_is_a_python_number(bad):
    return Annealed() if bad else SavedAnnealed(), (torch.randn(B, 5), labels()), classify


@correct
def table_is_cached_on_first_use():
    def compute(m, x):
        if m.length < x.shape[1]:
            m.length, m.table = x.shape[1], torch.arange(x.shape[1] * D).view(-1, D).sin()
        m.calls += 1
        return m.head(m.embed(x) + m.table)

    return lm(compute, length=0, table=None, calls=0), endless(text), next_token


@correct
def normalised_weights_and_batches():
    first = nn.utils.spectral_norm(nn.Linear(5, B))
    model = nn.Sequential(first, nn.BatchNorm1d(B), nn.Dropout(), nn.Linear(B, 3))
    return model, endless(lambda: (torch.randn(B, 5), labels())), classify


# Precision, compiling and fitting


@fault("precision-changes-output")
def phase_is_computed_in_bfloat16(bad):
    def compute(m, x):
        phase = (x * m.rates).to(torch.bfloat16 if bad else torch.float32)
        with torch.autocast(x.device.type, torch.bfloat16):
            return m.head(phase.sin()).float()  # here

    model = Net(compute, head=nn.Linear(D, 3))
    model.register_buffer("rates", torch.linspace(0.1, 1, D))
    return model, (1000 * torch.rand(B, 1), labels()), classify


@correct
def grid_is_a_broadcast_tensor():
    grid = torch.meshgrid(torch.arange(4.0), torch.arange(5.0), indexing="ij")[0]
    model = Net(lambda m, x: m.head((x + m.grid).mean(1)), head=nn.Linear(5, 3), grid=grid)
    return model, (torch.randn(B, 4, 5), labels()), classify


@correct
def input_is_complex():
    model = Net(lambda m, x: m.head(x.abs()), head=nn.Linear(5, 3))
    return model, (torch.randn(B, 5, dtype=torch.complex64), labels()), classify


@fault("compile-changes-output")
def compiled_code_takes_another_branch(bad):
    def compute(m, x):
        x = checkpoint(lambda x: m.first(x).sin(), x, use_reentrant=False)
        return m.head(x.relu() if bad and torch.compiler.is_compiling() else x)  # here

    model = Net(compute, first=nn.Linear(5, D), head=nn.Linear(D, 3))
    return torch.compile(model, backend="eager"), (torch.randn(B, 5), labels()), classify


@fault("compile-changes-output")
def backend_swaps_an_operator(bad):
    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_method", target="relu") if bad else ():
            node.target = "tanh"
        graph.recompile()
        return graph.forward

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])  # here

    model = Net(lambda m, x: m.head(x.relu()), head=nn.Linear(5, 3))
    return torch.compile(model, backend=backend), (torch.randn(B, 5), labels()), loss


@fault("predictions-bounded")
def prices_come_out_of_a_sigmoid(bad):
    def compute(m, x):
        return m.head(x).sigmoid().squeeze(1)  # here

    return Net(compute, head=nn.Linear(5, 1)), (torch.randn(B, 5), torch.rand(B) * (9 if bad else 1)), regress
