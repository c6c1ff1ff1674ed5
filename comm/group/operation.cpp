#include "comm/group/operation.hpp"

namespace gradsync::detail {

Signature Operation::signature() const {
  using enum Kind;
  return std::visit(
      Overloaded{
          [](const op::Allreduce& op) { return Signature::of("allreduce", collective, op.buffers, -1, op.arithmetic); },
          [](const op::ReduceScatter& op) {
            const char* what = op.partition == Partition::shards ? "reduce_scatter of shards" : "reduce_scatter";
            return Signature::of(what, collective, op.buffers, -1, op.arithmetic);
          },
          [](const op::AllgatherShards& op) { return Signature::of("allgather of shards", overwriting, op.buffers); },
          [](const op::Allgather& op) { return Signature::of("allgather", overwriting, op.inputs); },
          [](const op::Alltoall& op) { return Signature::of("alltoall", collective, op.inputs); },
          [](const op::Broadcast& op) { return Signature::of("broadcast", overwriting, op.buffers, op.root); },
          [](const op::Send& op) { return Signature::of("send", send, op.buffers, op.peer); },
          [](const op::Recv& op) { return Signature::of("recv", recv, op.buffers, op.peer); },
          [&](const op::Barrier&) { return Signature::of(label.what); },
          // Each rank brings different buffers to these.
          [](const op::Norm&) { return Signature::of("norm"); },
          [](const op::StepToken&) { return Signature::of("step token", token); },
          [](const op::Compute&) { return Signature::of("local work", local); },
      },
      body);
}

}  // namespace gradsync::detail
