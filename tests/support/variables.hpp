#pragma once

#include <cstdlib>
#include <map>
#include <optional>
#include <sstream>
#include <string>

namespace gradsync::test {

/// Sets environment variables, given as "NAME=VALUE NAME=VALUE", and restores them when it is destroyed.
class Variables {
 public:
  explicit Variables(const std::string& assignments) {
    std::istringstream words(assignments);
    for (std::string word; words >> word;) set(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
  }
  ~Variables() {
    for (const auto& [name, value] : before_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;

  void set(const std::string& name, const std::string& value) {
    const char* old = std::getenv(name.c_str());
    before_.try_emplace(name, old == nullptr ? std::nullopt : std::optional<std::string>(old));
    setenv(name.c_str(), value.c_str(), 1);
  }

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

}  // namespace gradsync::test
