"""The weights that a mixture of experts has beside its router and its stacks."""

from flax import struct


class ExpertWeights(struct.PyTreeNode):
    pass
