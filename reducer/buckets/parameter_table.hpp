#pragma once

#include <string>
#include <vector>

#include <gradsync/reducer.hpp>

namespace gradsync::detail {

/// The validated list of a Reducer's parameters, with their element counts.
class ParameterTable {
 public:
  explicit ParameterTable(std::vector<Parameter> parameters);

  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] const Parameter& operator[](ParameterId id) const { return parameters_[id]; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] bool is_sparse(ParameterId id) const { return parameters_[id].sparse_rows > 0; }
  [[nodiscard]] bool any_sparse() const { return any_sparse_; }
  /// These two describe what the parameter adds to its bucket, which for a sparse one is nothing.
  [[nodiscard]] std::size_t count(ParameterId id) const { return counts_[id]; }
  [[nodiscard]] std::size_t size_bytes(ParameterId id) const { return counts_[id] * size_of(parameters_[id].dtype); }
  /// Returns the parameter's name for a message: in quotes, with anything unprintable escaped.
  [[nodiscard]] std::string quoted(ParameterId id) const;

  void check_id(const char* call, ParameterId id) const {
    if (id >= size()) reject_id(call, id);
  }
  /// These also reject a parameter of the other kind.
  void check_dense(const char* call, ParameterId id) const;
  void check_sparse(const char* call, ParameterId id) const;

 private:
  [[noreturn]] void reject_id(const char* call, ParameterId id) const;

  std::vector<Parameter> parameters_;
  std::vector<std::size_t> counts_;
  bool any_sparse_ = false;
};

}  // namespace gradsync::detail
