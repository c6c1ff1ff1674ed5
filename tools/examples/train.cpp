// The README's example in full: ranks fit y = 3x - 1 together, each on its own data. Run it under any launcher.
#include <cmath>
#include <cstdio>

#include <gradsync/init.hpp>
#include <gradsync/reducer.hpp>

namespace {

struct Model {
  static constexpr gradsync::ParameterId kWeight = 0;
  static constexpr gradsync::ParameterId kBias = 1;

  void forward(int step, int rank) {
    x = static_cast<float>(((step + rank) % 5) - 2) / 2;
    error = (weight * x) + bias - ((3 * x) - 1);
  }
  void backward(gradsync::ParameterId id, const gradsync::Gradient& gradient) const {
    *static_cast<float*>(gradient.data) = id == kWeight ? error * x : error;
  }
  void update(const gradsync::Step& step) {
    weight -= 0.2F * *static_cast<const float*>(step.gradient(kWeight).data);
    bias -= 0.2F * *static_cast<const float*>(step.gradient(kBias).data);
  }

  float weight = 0;
  float bias = 0;
  float x = 0;
  float error = 0;
};

void train(Model& model) {
  auto group = gradsync::init();  // on GPUs, init({.device = gradsync::local_device()})
  gradsync::Reducer reducer(group, {{"weight", {1, 1}}, {"bias", {1}}});

  for (int step = 0; step < 200; ++step) {
    model.forward(step, group.rank());
    reducer.begin();
    for (const auto id : {Model::kBias, Model::kWeight}) {
      model.backward(id, reducer.gradient(id));  // written where it will be reduced
      reducer.mark_ready(id);                    // launches a bucket that is full
    }
    model.update(reducer.finish());  // every rank holds the mean
  }
}

}  // namespace

int main() {
  Model model;
  try {
    train(model);
  } catch (const gradsync::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  std::printf("y = %.3f x %+.3f\n", model.weight, model.bias);
  return std::fabs(model.weight - 3) + std::fabs(model.bias + 1) < 1e-3F ? 0 : 1;
}
