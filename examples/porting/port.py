"""The MindSpore port of original.py, with a common mistake: its GELU is the tanh approximation by default.

The argument `fixed` gives the faithful port.
"""

import sys

import mindspore
from hyperhooks.integrations.mindspore import attach
from mindspore import Tensor, nn
from weights import BATCHES, WEIGHTS


class Block(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Dense(16, 32)
        self.act = nn.GELU(approximate=False) if "fixed" in sys.argv else nn.GELU()
        self.down = nn.Dense(32, 4)

    def construct(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)))


network = Block()
for name, parameter in network.parameters_and_names():
    parameter.set_data(Tensor(WEIGHTS[name]))
optimizer = nn.SGD(network.trainable_params(), learning_rate=0.1)
gradients_of = mindspore.grad(lambda x, y: nn.MSELoss()(network(x), y), None, optimizer.parameters)

with attach(network, optimizer):
    for x, y in BATCHES:
        optimizer(gradients_of(Tensor(x), Tensor(y)))
