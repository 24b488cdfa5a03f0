// cuDNN with sizes and no arithmetic. PyTorch's own code chooses the plans and allocates for them.
// The sizes are made up: they have the kind of real ones, not their values.
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace api {  // for its constants; the functions below take fewer arguments
#include "cudnn_constants.h"
}
using namespace api;

#define SUCCEEDS(name) int name() { return 0; }
#define SIZE_IS_ZERO(name, ...) int name(__VA_ARGS__, size_t* bytes) { *bytes = 0; return 0; }
using P = void*;

extern "C" thread_local float emulated_last_milliseconds;

namespace {

size_t width_of(int64_t type) { return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2; }

// A convolution's plans, as a heuristic would order them. The last is only ever tried by cudnn.benchmark.
struct Plan { double workspace_share; float milliseconds; };  // of its input and output together
constexpr Plan kPlans[] = {{0.5, 1}, {0, 4}, {6, 2}};
constexpr int64_t kPlanCount = 3;
constexpr int64_t kFixedBytes = 4099;  // as on an H100, the batch size divides no workspace

// The graph API describes everything by attributes, some of which are other descriptors.
struct Descriptor {
  std::map<int, std::vector<int64_t>> numbers;
  std::map<int, std::vector<Descriptor>> parts;

  int64_t number(int name) const { return numbers.count(name) ? numbers.at(name).at(0) : 0; }
  const Descriptor& part(int name) const { return parts.at(name).at(0); }

  size_t activation_bytes() const {
    size_t bytes = 0;
    if (int64_t id = number(CUDNN_ATTR_TENSOR_UNIQUE_ID); id == 'x' || id == 'y') {
      bytes = width_of(number(CUDNN_ATTR_TENSOR_DATA_TYPE));
      for (int64_t length : numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS)) bytes *= length;
    }
    for (auto& [name, some] : parts) for (auto& one : some) bytes += one.activation_bytes();
    return bytes;
  }

  const Plan& plan() const { return kPlans[part(CUDNN_ATTR_ENGINECFG_ENGINE).number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)]; }
  int64_t workspace_bytes() const { return plan().workspace_share ? plan().workspace_share * activation_bytes() + kFixedBytes : 0; }
};

struct Rnn {
  int gates, directions, inputs, hidden, outputs, layers;
  size_t width;

  size_t matrix(int layer, int index) const {
    if (index >= 2 * gates) return outputs == hidden ? 0 : size_t(outputs) * hidden;  // the projection
    return size_t(hidden) * (index >= gates ? outputs : layer < directions ? inputs : directions * outputs);
  }
  // All the matrices come first, and then the biases.
  size_t before(int layer, int index) const {
    size_t count = 0;
    for (int at = 0; at < layer * (2 * gates + 1) + index; ++at) count += matrix(at / (2 * gates + 1), at % (2 * gates + 1));
    return count;
  }
  size_t before_bias(int layer, int index) const { return before(layers, 0) + size_t(layer * 2 * gates + index) * hidden; }
};
struct Described { std::mutex lock; std::map<P, Rnn> rnns; std::map<P, size_t> positions; };
Described& described() { static auto* all = new Described; return *all; }
template <class Value> Value find(std::map<P, Value>& in, P key) { std::lock_guard guard(described().lock); return in.at(key); }

void describe_tensor(P tensor, const Rnn& rnn, int rows, int columns) {
  using Set = int (*)(P, int, int, const int*, const int*);
  static auto set = Set(dlsym(dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD), "cudnnSetTensorNdDescriptor"));
  int lengths[] = {1, rows, columns}, strides[] = {rows * columns, columns, 1};
  if (tensor) set(tensor, rnn.width == 4 ? CUDNN_DATA_FLOAT : CUDNN_DATA_HALF, 3, lengths, strides);
}

}  // namespace

extern "C" {

// Convolutions through the legacy API, with no workspace
struct AlgorithmChoice { int algorithm, status; float time; size_t memory; int determinism, math_type, reserved[3]; };
#define CHOOSES_ALGORITHM(name, ...) \
  int name(__VA_ARGS__, int, int* found, AlgorithmChoice* out) { *found = 1; *out = {1, 0, 0, 0, 1, 0, {}}; return 0; }
#define CONVOLUTION(pass) \
  CHOOSES_ALGORITHM(cudnnGetConvolution##pass##Algorithm_v7, P, P, P, P, P) \
  CHOOSES_ALGORITHM(cudnnFindConvolution##pass##AlgorithmEx, P, P, P, P, P, P, P, P) \
  SIZE_IS_ZERO(cudnnGetConvolution##pass##WorkspaceSize, P, P, P, P, P, int) SUCCEEDS(cudnnConvolution##pass)
CONVOLUTION(Forward) CONVOLUTION(BackwardData) CONVOLUTION(BackwardFilter)
SUCCEEDS(cudnnSetStream)
int cudnnGetStream(P, P* stream) { *stream = nullptr; return 0; }

// Convolutions through the graph API, with workspaces
int cudnnBackendCreateDescriptor(int, Descriptor** out) { *out = new Descriptor; return 0; }
int cudnnBackendDestroyDescriptor(Descriptor* descriptor) { delete descriptor; return 0; }
SUCCEEDS(cudnnBackendFinalize)

int cudnnBackendSetAttribute(Descriptor* descriptor, int name, int type, int64_t count, const void* values) {
  descriptor->numbers.erase(name);
  descriptor->parts.erase(name);
  for (int64_t at = 0; at < count; ++at) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) descriptor->parts[name].push_back(*static_cast<Descriptor* const*>(values)[at]);
    if (type == CUDNN_TYPE_INT64) descriptor->numbers[name].push_back(static_cast<const int64_t*>(values)[at]);
    if (type == CUDNN_TYPE_DATA_TYPE) descriptor->numbers[name].push_back(static_cast<const int*>(values)[at]);
  }
  return 0;
}

int cudnnBackendGetAttribute(Descriptor* descriptor, int name, int type, int64_t room, int64_t* found, void* out) {
  Descriptor answer = *descriptor;
  if (name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT) answer.numbers[name] = {kPlanCount};
  if (name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE) answer.numbers[name] = {descriptor->workspace_bytes()};
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
    answer.numbers[name] = {descriptor->part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).workspace_bytes()};
  for (int64_t index = 0; name == CUDNN_ATTR_ENGINEHEUR_RESULTS && index < kPlanCount; ++index) {
    Descriptor engine{{{CUDNN_ATTR_ENGINE_GLOBAL_INDEX, {index}}}, descriptor->parts};
    answer.parts[name].push_back({{}, {{CUDNN_ATTR_ENGINECFG_ENGINE, {engine}}}});
  }
  bool are_parts = type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  int64_t count = are_parts ? answer.parts[name].size() : type == CUDNN_TYPE_INT64 ? answer.numbers[name].size() : 0;
  if (out && room) count = std::min(count, room);
  for (int64_t at = 0; out && at < std::min(count, room); ++at) {
    if (are_parts) *static_cast<Descriptor**>(out)[at] = answer.parts[name][at];
    else static_cast<int64_t*>(out)[at] = answer.numbers[name][at];
  }
  if (found) *found = count;
  return 0;
}

int cudnnBackendExecute(P, Descriptor* plan) {
  emulated_last_milliseconds = plan->part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).plan().milliseconds;
  return 0;
}

// Batch norm
SIZE_IS_ZERO(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, P, int, int, P, P, P, P, P)
SIZE_IS_ZERO(cudnnGetBatchNormalizationBackwardExWorkspaceSize, P, int, int, P, P, P, P, P, P, P)
SIZE_IS_ZERO(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, P, int, int, P, P)
SUCCEEDS(cudnnBatchNormalizationForwardTrainingEx) SUCCEEDS(cudnnBatchNormalizationForwardInference) SUCCEEDS(cudnnBatchNormalizationBackwardEx)

// RNNs
int cudnnDropoutGetStatesSize(P, size_t* bytes) { *bytes = 2211840; return 0; }
SUCCEEDS(cudnnSetDropoutDescriptor) SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnRNNForward) SUCCEEDS(cudnnRNNBackwardData_v8) SUCCEEDS(cudnnRNNBackwardWeights_v8)

int cudnnSetRNNDescriptor_v8(P rnn, int, int cell, int, int both_ways, int, int type, int, int, int inputs, int hidden, int outputs, int layers) {
  std::lock_guard guard(described().lock);
  int gates = cell == 2 ? 4 : cell == 3 ? 3 : 1;  // an LSTM, a GRU, or a plain one
  described().rnns[rnn] = {gates, 1 + both_ways, inputs, hidden, outputs ? outputs : hidden, layers * (1 + both_ways), width_of(type)};
  return 0;
}
int cudnnSetRNNDataDescriptor(P data, int, int, int longest, int samples) {
  std::lock_guard guard(described().lock);
  described().positions[data] = size_t(longest) * samples;
  return 0;
}
int cudnnGetRNNWeightSpaceSize(P, P descriptor, size_t* bytes) {
  Rnn rnn = find(described().rnns, descriptor);
  *bytes = rnn.width * rnn.before_bias(rnn.layers, 0);
  return 0;
}
int cudnnGetRNNWeightParams(P, P descriptor, int layer, size_t, char* all, int index, P matrix, char** at, P bias, char** bias_at) {
  Rnn rnn = find(described().rnns, descriptor);
  describe_tensor(matrix, rnn, rnn.hidden, rnn.matrix(layer, index) / rnn.hidden);
  describe_tensor(bias, rnn, rnn.hidden, 1);
  if (at) *at = all + rnn.width * rnn.before(layer, index);
  if (bias_at) *bias_at = all + rnn.width * rnn.before_bias(layer, index);
  return 0;
}
int cudnnGetRNNTempSpaceSizes(P, P descriptor, int trains, P data, size_t* workspace, size_t* reserve) {
  Rnn rnn = find(described().rnns, descriptor);
  *workspace = find(described().positions, data) * rnn.hidden * (rnn.gates + 1) * rnn.width + kFixedBytes;
  if (reserve) *reserve = trains ? *workspace * rnn.layers : 0;
  return 0;
}

}  // extern "C"
