"""Stands in for `torch.nn.utils`."""

from opscript.nn.utils import rnn as rnn
