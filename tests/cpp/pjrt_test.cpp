#include <array>
#include <vector>

#include <gtest/gtest.h>

#include "instep/hlo/ops.h"
#include "instep/hlo/syntax.h"
#include "instep/pjrt/client.h"
#include "instep/pjrt/plugin_heap.h"

namespace instep::pjrt {
namespace {

const Plugin& plugin() { return Plugin::load(INSTEP_CPU_PLUGIN); }

// The row sums of 2x + 1.
std::string program(int64_t columns) {
  hlo::Builder builder;
  const hlo::Value x = builder.parameter({hlo::DType::kF32, {2, columns}});
  return "func.func @main" + definition_of(builder.finish({reduce_sum(2 * x + 1, {1})}));
}

std::array<float, 2> run(const Client& client, const Executable& executable,
                         const std::vector<float>& x) {
  const std::array<int64_t, 2> shape{2, std::ssize(x) / 2};
  const Buffer input = client.upload(client.devices()[0], PJRT_Buffer_Type_F32, shape, x.data());
  std::array<float, 2> sums{};
  executable.run(client.devices()[0], std::array{input.get()})[0].read(
      std::as_writable_bytes(std::span(sums)));
  return sums;
}

template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(Pjrt, RunsAProgramAndItsSerializedForm) {
  const Client client(plugin());
  const Executable compiled = client.compile(program(3), {});
  const std::vector<float> x{1, 2, 3, 4, 5, 6};
  EXPECT_EQ(run(client, compiled, x), (std::array{15.F, 33.F}));
  EXPECT_EQ(run(client, client.deserialize(compiled.serialize()), x), (std::array{15.F, 33.F}));
}

TEST(Pjrt, MakesAsManyDevicesAsAsked) {
  const Client client(plugin(), {{"cpu_device_count", int64_t{3}}});
  EXPECT_EQ(client.platform(), "cpu");
  EXPECT_EQ(client.devices().size(), 3);
}

TEST(Pjrt, ErrorsKeepThePluginsWords) {
  const Client client(plugin());
  const std::string error =
      error_of([&] { client.compile(program(3), {.flags = {{"xla_no_such_flag", true}}}); });
  EXPECT_NE(error.find("xla_no_such_flag"), std::string::npos) << error;
}

TEST(Pjrt, RefusesWhatIsNoPlugin) {
  EXPECT_NE(error_of([] { Plugin::load("/no/such/plugin.so"); }).find("Cannot load"),
            std::string::npos);
  EXPECT_NE(error_of([] { Plugin::load("libm.so.6"); }).find("GetPjrtApi"), std::string::npos);
}

TEST(Pjrt, LargeBuffersComeFromThePool) {
  redirect_heap(plugin());
  const Client client(plugin());
  const std::vector<float> x(size_t{1} << 18U, 1);
  EXPECT_EQ(run(client, client.compile(program(std::ssize(x) / 2), {}), x)[0], 3 << 17);
  EXPECT_GE(plugin_heap().usage().peak, x.size() * sizeof(float));
}

}  // namespace
}  // namespace instep::pjrt
