"""Rules are pure functions, so a record that is written by hand will do."""

import numpy as np
import pytest
from scripts import run_python, write_script

from hyperhooks.rules import Blind, Skip, rule
from hyperhooks.rules.data.sorted_batches import each_batch_has_one_class
from hyperhooks.rules.loss.softmax_first import probabilities_as_logits
from hyperhooks.rules.optimizer.wiped_before_step import step_gets_nothing
from hyperhooks.trace import (
    Backward,
    Batch,
    Field,
    LoopLog,
    Model,
    Op,
    Optimizer,
    Parameter,
    Site,
    Trace,
    Update,
)
from hyperhooks.trace.ops import Targets


def classified(*functions):
    ops = [Op("linear")]
    for name in (*functions, "cross_entropy"):
        ops.append(Op(name, [ops[-1]], site=Site(Model("Net"), "head", "net.py:7")))
    return Trace(ops, losses=ops[-1:])


def test_a_trace():
    [finding] = probabilities_as_logits(classified("softmax", "view"))
    assert (finding.severity, finding.owner_fqn, finding.facts["source"]) == ("error", "head", "net.py:7")
    assert probabilities_as_logits(classified("log_softmax")) == []
    assert isinstance(*probabilities_as_logits(Trace()), Skip)
    assert probabilities_as_logits(Trace(hidden="it is scripted")) == [Blind("it is scripted")]


def test_a_later_pass_without_labels_leaves_sorted_ones_found():
    labels, labelled = np.zeros(16, int), classified()
    labelled.losses[0].targets = Targets(labels, labels == 0)
    labelled.batch = Batch({"y": Field("y", (16,), values=labels)})
    finding, _ = each_batch_has_one_class([labelled] * 8 + [Trace()], False)
    assert finding.owner_fqn == "y"


@pytest.mark.parametrize(("at_the_step", "codes"), [(0.0, ["gradients-wiped"]), (2.0, [])])
def test_a_loop_log(at_the_step, codes):
    optimizer, log = Optimizer("SGD", groups=[[Parameter("weight", (2, 2), Model("Net"))]]), LoopLog()
    log.rows.append(Backward(before={optimizer: np.zeros(1)}, after={optimizer: np.full(1, 2.0)}))
    log.add_update(update := Update(optimizer, before=np.full(1, at_the_step)))
    assert [finding.code for finding in step_gets_nothing(update, log)] == codes


def test_a_rule_must_say_what_it_judges():
    with pytest.raises(TypeError, match="must take one of trace, "):
        rule("odd", "error")(lambda graph: None)


def test_rules_need_no_torch(tmp_path):
    script = "import sys, hyperhooks.rules as r; assert r.default_rules(); print('torch' in sys.modules)"
    assert run_python(write_script(tmp_path, script), folder=tmp_path, hyperhooks="").stdout == "False\n"
