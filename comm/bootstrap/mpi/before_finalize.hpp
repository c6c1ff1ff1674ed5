#pragma once

#include <mpi.h>

#include <atomic>
#include <functional>
#include <utility>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/retire.hpp"

namespace gradsync::detail::mpi {

/// Calls `action` once: when MPI_Finalize begins, or when this object is destroyed if that is earlier. It uses the
/// delete callback of an attribute of MPI_COMM_SELF, which MPI_Finalize runs first. A forked child never calls it.
class BeforeFinalize {
 public:
  explicit BeforeFinalize(std::function<void()> action) : action_(std::move(action)) {
    finish_retirements_at_finalize();
    const auto on_delete = [](MPI_Comm, int, void* self, void*) {
      if (!is_inherited()) static_cast<BeforeFinalize*>(self)->action_();
      static_cast<BeforeFinalize*>(self)->called_ = true;
      return MPI_SUCCESS;
    };
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key_, nullptr), "MPI_Comm_create_keyval");
    check(MPI_Comm_set_attr(MPI_COMM_SELF, key_, this), "MPI_Comm_set_attr");
  }
  ~BeforeFinalize() {
    if (called_) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }

 private:
  std::function<void()> action_;
  int key_ = MPI_KEYVAL_INVALID;
  std::atomic<bool> called_ = false;
};

}  // namespace gradsync::detail::mpi
