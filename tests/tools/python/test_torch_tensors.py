"""Parameters and buffers of unusual kinds, and how ranks match them."""

import contextlib

import gradsync
import torch
from known_gradients import Case, Weights, X
from torch import nn
from torch_ranks import RANK, wrap
from torch_ranks import setUpModule as setUpModule


class Tensors(Case):
    def test_buffers_of_every_kind_get_rank_0s_values(self):
        def buffers(rank):
            numbers = torch.arange(4.0) + rank
            return {
                "mask": numbers % 2 == 0,
                "short": numbers.to(torch.int16),
                "conjugate": (numbers * 1j).conj(),
                "conjugate_on_rank_0": (numbers * 1j).conj() if rank == 0 else numbers * 1j,
                "negated": (numbers[:1] * 1j).conj().imag,
                "transposed": numbers.clone().view(2, 2).t(),
                "expanded": numbers[:1].clone().expand(3),
                "empty": numbers[:0],
                "whole": numbers,
                "part": numbers[1:3],
            }

        net = Weights()
        for name, buffer in buffers(RANK).items():
            net.register_buffer(f"{name}_buffer", buffer)
        model = wrap(net)
        model()
        self.assertEqual([b.tolist() for b in net.buffers()], [b.tolist() for b in buffers(0).values()])

    def test_parameters_over_one_storage(self):
        net = Weights("ab")
        net.b.data = net.a.data.fill_(RANK + 1)
        model = wrap(net)
        self.assertEqual((net.b.item(), net.b.data_ptr()), (1, net.a.data_ptr()))
        self.assert_steps(net, lambda: model(lambda self: (self.a + 2 * self.b) * X).backward(), [1.5, 3.0])

    def test_buffers_and_frozen_parameters_are_paired_by_name(self):
        net = Weights()
        for name, value in [("near", 1.0), ("far", 100.0)][:: -1 if RANK else 1]:
            net.register_buffer(name, torch.tensor(value + RANK))
            net.register_parameter(f"{name}_weight", nn.Parameter(torch.tensor(value + RANK), requires_grad=False))
        wrap(net)()
        self.assertEqual([t.item() for t in (net.near, net.far, net.near_weight, net.far_weight)], [1, 100, 1, 100])

    def test_buffers_with_other_names_are_rejected(self):
        net = Weights()
        net.register_buffer("far" if RANK else "near", torch.zeros(1))
        with self.assertRaisesRegex(gradsync.UsageError, "rank 0 has 'near' .*, and rank 1 has not"):
            wrap(net)

    def test_anything_may_be_on_the_ignore_list(self):
        net = Weights()
        net.table, net.lazy = nn.Embedding(RANK + 1, 1, sparse=True), nn.LazyLinear(1, bias=False)
        net.elsewhere = nn.Linear(1, 1, bias=False, device="meta", dtype=torch.complex64)
        net.register_buffer("graph", torch.eye(RANK + 1).to_sparse())
        net._ddp_params_and_buffers_to_ignore = ["table.weight", "lazy.weight", "elsewhere.weight", "graph"]
        with contextlib.closing(wrap(net)) as model:
            for _ in range(2):
                model(lambda self: self.a * X + self.table(torch.tensor([0]))[0] * X).backward()
        self.assertEqual((net.a.grad.item(), net.table.weight.grad.to_dense()[0].item()), (3.0, 2 * (RANK + 1)))
