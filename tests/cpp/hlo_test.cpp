#include <gtest/gtest.h>

#include "instep/hlo/collectives.h"
#include "instep/hlo/ops.h"
#include "instep/hlo/syntax.h"

namespace instep::hlo {
namespace {

class Hlo : public testing::Test {
 protected:
  Value floats(Shape shape) { return builder_.parameter({DType::kF32, std::move(shape)}); }
  Value integers(Shape shape) { return builder_.parameter({DType::kI64, std::move(shape)}); }
  Function finish(const Values& results) const { return builder_.finish(results); }

 private:
  Builder builder_;
};

TEST_F(Hlo, TypesPrintAsStableHlo) {
  EXPECT_EQ(text(Type{DType::kBF16, {2, 3}}), "tensor<2x3xbf16>");
  EXPECT_EQ(text(Type{.dtype = DType::kBool}), "tensor<i1>");
  EXPECT_EQ(text(kTokenType), "!stablehlo.token");
}

TEST_F(Hlo, BinaryOpsBroadcastAsNumPyDoes) {
  EXPECT_EQ((floats({4, 1, 3}) + floats({5, 1})).shape(), (Shape{4, 5, 3}));
  EXPECT_EQ((floats({0, 3}) * floats({1, 3})).shape(), (Shape{0, 3}));
  EXPECT_EQ((floats({2}) < 1).dtype(), DType::kBool);
}

TEST_F(Hlo, ShapeRules) {
  EXPECT_EQ(matmul(floats({7, 2, 3}), floats({7, 3, 5}), DType::kF32).shape(), (Shape{7, 2, 5}));
  EXPECT_EQ(transpose(floats({2, 3, 4}), {2, 0, 1}).shape(), (Shape{4, 2, 3}));
  EXPECT_EQ(slice_dim(floats({2, 9}), 1, 1, 8, 3).shape(), (Shape{2, 3}));
  EXPECT_EQ(keep_dims(reduce_sum(floats({2, 3, 4}), {0, 2}), {0, 2}).shape(), (Shape{1, 3, 1}));
  EXPECT_EQ(gather(floats({9, 8, 7}), integers({5, 6, 2})).shape(), (Shape{5, 6, 7}));
  EXPECT_EQ(bitcast(floats({3}), DType::kU8).shape(), (Shape{3, 4}));
  EXPECT_EQ(all_to_all(floats({6, 5}), 0, 1, {.lists = {{0, 2, 1}}}).shape(), (Shape{2, 15}));
}

TEST_F(Hlo, RulesRefuseWhatTheCompilerWould) {
  EXPECT_THROW(floats({2}) + floats({3}), RuleError);
  EXPECT_THROW(floats({2}) + integers({2}), RuleError);
  EXPECT_THROW(floats({2}) & floats({2}), RuleError);
  EXPECT_THROW(exp(integers({2})), RuleError);
  EXPECT_THROW(reshape(floats({2, 3}), {5}), RuleError);
  EXPECT_THROW(transpose(floats({2, 3}), {0, 0}), RuleError);
  EXPECT_THROW(reduce_sum(floats({2, 3}), {2}), RuleError);
  EXPECT_THROW(matmul(floats({2, 3}), floats({4, 5}), DType::kF32), RuleError);
  EXPECT_THROW(concatenate({floats({2, 3}), floats({2, 4})}, 0), RuleError);
  EXPECT_THROW(all_gather(floats({2}), 0, {.lists = {{0, 1}, {2}}}), RuleError);
}

TEST_F(Hlo, OpsThatChangeNothingAreNotEmitted) {
  const Value x = floats({2, 3});
  EXPECT_EQ(convert(transpose(reshape(x, {2, 3}), {0, 1}), DType::kF32).id(), x.id());
}

TEST_F(Hlo, AFunctionKeepsOnlyWhatItsResultsNeed) {
  tanh(floats({2}));
  const Function function = finish({exp(floats({3}))});
  EXPECT_EQ(function.used_parameters, std::vector{1});
  EXPECT_EQ(definition_of(function).find("tanh"), std::string::npos);
  EXPECT_NE(definition_of(function).find("stablehlo.exponential"), std::string::npos);
}

}  // namespace
}  // namespace instep::hlo
