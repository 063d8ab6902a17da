#include "instep/lower/attention/cudnn.h"

#include <cmath>
#include <iomanip>

#include "instep/hlo/custom_call.h"

namespace instep::lower {
namespace {

// cuDNN takes [batch, length, heads, width], and gives arrays that lie so in memory.
const Dims kCudnnOrder{0, 2, 1, 3};

// The call's scale is a constant, and the program's is not. So it gets the usual one.
double usual_scale(const Attention& a) {
  return 1 / std::sqrt(static_cast<double>(a.query.size(3)));
}

// By the rest of the scale, which is mostly 1.
Value rescaled(const Attention& a, Value x) {
  return convert(widened(x) * (a.scale / usual_scale(a)), x.dtype());
}

// An xla.DotDimensionNumbers. An array of pairs has its heads in dimension 1, and others in 2.
std::string product_of_heads(std::string_view name, int left, int right, bool is_left_pairs) {
  return text('"', name, R"(_dot_dimension_numbers": {"lhs_contracting_dimensions": [)", left,
              R"(], "rhs_contracting_dimensions": [)", right, R"(], "lhs_batch_dimensions": [0, )",
              is_left_pairs ? 1 : 2, R"(], "rhs_batch_dimensions": [0, 2]})");
}

// An xla.gpu.GpuBackendConfig, as JSON.
std::string configuration(const Attention& a, const std::vector<std::string>& products) {
  return text(
      R"({"cudnn_fmha_backend_config": {"algorithm": {"math_type": "TENSOR_OP_MATH", )",
      R"("tuning_knobs": {"17": 1, "24": 0}, "is_cudnn_frontend": true, "workspace_size": 0}, )",
      R"("fmha_scale": )", std::setprecision(17), usual_scale(a),
      R"(, "intermediate_tensor_shape": {"element_type": ")",
      a.query.dtype() == DType::kBF16 ? "BF16" : "F16", R"(", "dimensions": [)",
      context().target().is_partitioned() ? text("<b>, <h>, ", a.query.size(2), ", ", a.key.size(2))
                                          : join(a.pairs().shape),
      R"(], "layout": {"minor_to_major": [3, 2, 1, 0]}, )",
      R"("is_dynamic_dimension": [false, false, false, false]}, "is_flash_attention": true, )",
      R"("mask_type": ")", a.is_causal ? "CAUSAL" : "NO_MASK", R"(", "max_seg_per_batch": 1, )",
      join(products), "}}");
}

Values call_cudnn(const Attention& a, std::string target, Values operands,
                  std::vector<Type> results, const std::vector<std::string>& products) {
  operands.insert(operands.begin(), {rescaled(a, a.query), a.key, a.value});
  for (Value& x : operands) x = x.rank() == 4 ? transpose(x, kCudnnOrder) : x;
  results.push_back({DType::kU8, {0}});  // XLA gives this workspace its size.
  std::vector<Dims> orders;
  for (const Type& type : results)
    orders.push_back(type.rank() == 4 ? kCudnnOrder : dim_range(0, type.rank()));
  Values found =
      vendor_call(std::move(target), configuration(a, products), operands, results, orders);
  context().weigh(std::ssize(products) * element_count(a.pairs().shape) * a.key.size(3) /
                  (a.is_causal ? 2 : 1));
  if (context().target().is_partitioned()) {
    const auto word = [](const char* of_heads) {
      return [=](Value x) { return x.rank() == 4 ? of_heads : x.rank() == 3 ? "bh." : "."; };
    };
    context().divide_by(join(operands, ",", word("b.h.")) + "->" + join(found, ",", word("bh..")));
  }
  found.pop_back();
  return found;
}

}  // namespace

bool suits_cudnn(const Attention& a) {
  constexpr int64_t kWidest = 128;
  const int64_t width = a.key.size(3);
  return context().target().has_cudnn_attention && is_half(a.query.dtype()) && !a.mask &&
         !a.seeds && width == a.value.size(3) && width % 8 == 0 && width <= kWidest &&
         std::min(a.query.size(2), a.key.size(2)) > 1 && a.query.count() > 0 &&
         (!a.is_causal || a.query.size(2) == a.key.size(2));
}

Values attend_by_cudnn(const Attention& a) {
  return call_cudnn(a, "__cudnn$fmhaSoftmax", {}, {a.output_type(), a.rows()},
                    {product_of_heads("bmm1", 3, 3, false), product_of_heads("bmm2", 3, 1, true)});
}

Values differentiate_by_cudnn(const Attention& a, const Saved& saved) {
  Values grads =
      call_cudnn(a, "__cudnn$fmhaSoftmaxBackward", {saved.log_sum_exp, saved.grad, saved.output},
                 types_of({a.query, a.key, a.value}),
                 {product_of_heads("bmm1_grad_gemm1", 2, 1, true),
                  product_of_heads("bmm1_grad_gemm2", 3, 1, true),
                  product_of_heads("bmm2_grad_gemm1", 2, 1, true),
                  product_of_heads("bmm2_grad_gemm2", 3, 3, false)});
  grads[0] = rescaled(a, grads[0]);
  return grads;
}

}  // namespace instep::lower
