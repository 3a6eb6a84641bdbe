"""A trial's trees as a torch module. No gradient passes through them."""

import torch
from torch import Tensor, nn

from tune_titanic.learners.trees.arrays import TreeArrays
from tune_titanic.learners.trees.spec import PROBABILITY_SMOOTHING, Architecture

_MAX_BLOCK_ELEMENTS = 2**21


class TreeSum(nn.Module):
    """Maps inputs [rows, inputs] to one replica's sums of leaf values, [rows, outputs]."""

    def __init__(self, trees: TreeArrays, output_count: int) -> None:
        super().__init__()
        self._output_count = output_count
        for name, array in trees._asdict().items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, inputs: Tensor) -> Tensor:
        roots, feature, threshold, branches, values = map(self.get_buffer, TreeArrays._fields)
        sums = []
        for block in inputs.split(max(1, _MAX_BLOCK_ELEMENTS // (len(roots) * values.shape[1]))):
            nodes, previous_nodes = roots.expand(len(block), -1), None
            while previous_nodes is None or not torch.equal(nodes, previous_nodes):
                goes_right = block.gather(1, feature[nodes].long()) > threshold[nodes]
                previous_nodes, nodes = nodes, branches[nodes, goes_right.int()]
            sums.append(values[branches[nodes, 1]].flatten(1).unflatten(1, (-1, self._output_count)).sum(dim=1))
        return torch.cat(sums)


class MeanOfTrees(nn.ModuleList):
    def __init__(self, architecture: Architecture, replicas: list[TreeArrays]) -> None:
        super().__init__(TreeSum(replica, architecture.output_count) for replica in replicas)
        self._architecture = architecture

    def forward(self, x: Tensor) -> Tensor:
        architecture = self._architecture
        inputs, category_codes = x[:, list(architecture.source)], x.new_tensor(architecture.category_codes)
        inputs = torch.where(category_codes < 0, inputs, (inputs == category_codes).to(x.dtype))
        z = torch.stack([replica(inputs) for replica in self]).mean(dim=0)
        z = (z + PROBABILITY_SMOOTHING).log() if architecture.uses_logarithm else z
        z = z * architecture.factor + x.new_tensor(architecture.offsets)
        return architecture.link.compute_point_predictions(z.softmax(-1) if architecture.link.kind == "softmax" else z)
