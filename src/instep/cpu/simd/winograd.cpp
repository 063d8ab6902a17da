// F(2x2, 3x3) of Lavin and Gray's "Fast algorithms for convolutional neural networks": a tile of
// 2x2 responses takes 16 products for each pair of channels, where the definition takes 36. Larger
// tiles would save more, and lose a digit.

#include "instep/cpu/simd/winograd.h"

#include <algorithm>

#include "instep/cpu/simd/panels.h"
#include "instep/cpu/tuned/product.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

constexpr int64_t kTaps = 3;
// Of a transformed tile.
constexpr int64_t kSide = 4;
constexpr int64_t kPlaces = kSide * kSide;
// So many transformed tiles stay in the second cache: with all their places, and with one row of
// them.
constexpr int64_t kTilesAtOnce = 48;
constexpr int64_t kTilesInASum = 128;

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the type's attributes.
struct Line {
  Floats at[kSide];
};
struct Square {
  Line rows[kSide];
};
// NOLINTEND(modernize-avoid-c-arrays)

// The transforms along one dimension, and the transposes of two.
INSTEP_SIMD inline Line of_image(const Line& x) {
  return {x.at[0] - x.at[2], x.at[1] + x.at[2], x.at[2] - x.at[1], x.at[1] - x.at[3]};
}
INSTEP_SIMD inline Line of_filter(const Line& x) {
  const Floats ends = x.at[0] + x.at[2];
  return {x.at[0], (ends + x.at[1]) * 0.5F, (ends - x.at[1]) * 0.5F, x.at[2]};
}
INSTEP_SIMD inline Line to_filter(const Line& x) {
  const Floats middle = (x.at[1] + x.at[2]) * 0.5F;
  return {x.at[0] + middle, (x.at[1] - x.at[2]) * 0.5F, middle + x.at[3]};
}
INSTEP_SIMD inline Line to_response(const Line& x) {
  return {x.at[0] + x.at[1] + x.at[2], x.at[1] - x.at[2] - x.at[3]};
}
INSTEP_SIMD inline Line of_response(const Line& x) {
  return {x.at[0], x.at[0] + x.at[1], x.at[0] - x.at[1], -x.at[1]};
}

// The rows and columns of a square in memory. A vector holds several channels.
struct Grid {
  float* data;
  int64_t down;
  int64_t across;
};

// Applies it along both dimensions, to a square of kFrom, which gives one of kTo.
template <auto kTransform, int64_t kFrom, int64_t kTo>
INSTEP_SIMD [[gnu::always_inline]] inline void transform(Grid from, int64_t lanes, Grid to) {
  Square turned{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < kFrom; ++i) {
    Line row{};
#pragma GCC unroll 4
    for (int64_t j = 0; j < kFrom; ++j)
      row.at[j] = load(from.data + i * from.down + j * from.across, lanes);
    row = kTransform(row);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kTo; ++j) turned.rows[j].at[i] = row.at[j];
  }
#pragma GCC unroll 4
  for (int64_t j = 0; j < kTo; ++j) {
    const Line column = kTransform(turned.rows[j]);
#pragma GCC unroll 4
    for (int64_t i = 0; i < kTo; ++i) store(to.data + i * to.down + j * to.across, column.at[i]);
  }
}

// The results have room for whole vectors.
template <auto kTransform, int64_t kFrom, int64_t kTo>
INSTEP_SIMD void transform_channels(Grid from, int64_t channels, Grid to) {
  for (; channels >= kLanes; channels -= kLanes, from.data += kLanes, to.data += kLanes)
    transform<kTransform, kFrom, kTo>(from, kLanes, to);
  if (channels > 0) transform<kTransform, kFrom, kTo>(from, channels, to);
}

// One row of a transformed square: the transform of a * first + b * second.
struct Blend {
  int64_t first;
  int64_t second;
  float a;
  float b;
};

constexpr std::array<Blend, kSide> kImageRows{
    {{0, 2, 1, -1}, {1, 2, 1, 1}, {2, 1, 1, -1}, {1, 3, 1, -1}}};
constexpr std::array<Blend, kSide> kResponseRows{
    {{0, 0, 0.5, 0.5}, {0, 1, 1, 1}, {0, 1, 1, -1}, {1, 1, -0.5, -0.5}}};

// `place_of` gives where a channel's first result goes, and `across` leads to the next.
template <auto kTransform, int64_t kFrom, class Place>
INSTEP_SIMD void transform_row(Grid from, Blend blend, int64_t channels, Place place_of,
                               int64_t across) {
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    const float* const first = from.data + blend.first * from.down + channel;
    const float* const second = from.data + blend.second * from.down + channel;
    Line row{};
#pragma GCC unroll 4
    for (int64_t j = 0; j < kFrom; ++j) {
      row.at[j] = load(first + j * from.across, channels - channel) * blend.a +
                  load(second + j * from.across, channels - channel) * blend.b;
    }
    row = kTransform(row);
    float* const to = place_of(channel);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kSide; ++j) store(to + j * across, row.at[j]);
  }
}

// A response's tiles, in lines across it, and what each reads from another array.
class Tiles {
 public:
  // A tile reads a square of that side, which starts `padding` before its own corner.
  Tiles(const Convolution& c, const Array& source, Offsets response, Offsets padding, int64_t side)
      : down_(divide_up(response[2], 2)),
        across_(divide_up(response[3], 2)),
        lines_(response[0] * down_),
        source_(source,
                {{-padding[0], 2 * down_ + side - 2 - padding[0]},
                 {-padding[1], 2 * across_ + side - 2 - padding[1]}},
                c.parallel_for),
        origin_(-padding[0] * source_.stride(2) - padding[1] * source_.stride(3)) {}

  int64_t down() const { return down_; }
  int64_t across() const { return across_; }
  int64_t lines() const { return lines_; }
  Grid at(int64_t tile, int64_t channel = 0) const {
    const int64_t line = tile / across_;
    return {source_.data().as<float>() + origin_ + line / down_ * source_.stride(0) +
                2 * (line % down_ * source_.stride(2) + tile % across_ * source_.stride(3)) +
                channel,
            source_.stride(2), source_.stride(3)};
  }

 private:
  int64_t down_;
  int64_t across_;
  int64_t lines_;
  Bordered source_;
  int64_t origin_;
};

// A filter with a row for each input and tap, in the order of its memory, and a column for each
// output.
struct Weights {
  Weights(const Array& filter, int64_t input_dim)
      : has_taps_last(filter.strides[3] < filter.strides[input_dim]),
        inputs(filter.sizes[input_dim]),
        matrix{filter.data,
               has_taps_last ? filter.points(filter.along(input_dim))
                             : outer_sum(filter.points(), filter.along(input_dim)),
               filter.along(1 - input_dim)} {}

  // An input's taps in a copy of some columns.
  Grid taps_in(const ScratchMatrix& copy, int64_t input) const {
    const int64_t across = (has_taps_last ? 1 : inputs) * copy.stride();
    return {copy.row(has_taps_last ? input * kTaps * kTaps : input), kTaps * across, across};
  }

  bool has_taps_last;
  int64_t inputs;
  Unfolded matrix;
};

// For each place, a right operand.
class TransformedFilter {
 public:
  TransformedFilter(const Weights& weights, bool is_flipped, const ParallelFor& parallel_for)
      : inputs_(weights.inputs),
        stride_(spread(Panels::floats_for(inputs_, weights.matrix.whole().width()))),
        memory_(kPlaces * stride_) {
    const Matrix all = weights.matrix.whole();
    parallel_for(divide_up(all.width(), kTileWidth), 1, [&](int64_t begin, int64_t end) {
      const ScratchMatrix some(all.height(), kTileWidth, kTileWidth);
      for (int64_t first = begin * kTileWidth; first < end * kTileWidth; first += kTileWidth) {
        const Matrix columns = all.with_columns(first, std::min(kTileWidth, all.width() - first));
        copy(columns, some.like(columns));
        for (int64_t input = 0; input < inputs_; ++input) {
          Grid taps = weights.taps_in(some, input);
          if (is_flipped)
            taps = {taps.data + (kTaps - 1) * (taps.down + taps.across), -taps.down, -taps.across};
          transform_channels<of_filter, kTaps, kSide>(
              taps, columns.width(), {at(0).at(input, first), kSide * stride_, stride_});
        }
      }
    });
  }

  Panels at(int64_t place) const { return {memory_.data() + place * stride_, inputs_}; }

 private:
  int64_t inputs_;
  int64_t stride_;
  Scratch memory_;
};

// For each place, a matrix with a row for each tile or input.
class Transformed {
 public:
  Transformed(int64_t places, int64_t height, int64_t width)
      : stride_(spread(width)), across_(spread(height * stride_)), memory_(places * across_) {}

  Strided at(int64_t place) const { return {memory_.data() + place * across_, stride_}; }
  Grid row(int64_t i, int64_t column = 0) const {
    return {memory_.data() + i * stride_ + column, kSide * across_, across_};
  }

 private:
  int64_t stride_;
  int64_t across_;
  Scratch memory_;
};

INSTEP_SIMD void add_bias(const ScratchMatrix& pixels, int64_t count, const float* bias,
                          int64_t width) {
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < width; j += kLanes)
      store(pixels.row(i) + j, load(pixels.row(i) + j) + load(bias + j, width - j));
  }
}

void convolve(const Convolution& c, const Array& x, Offsets padding,
              const TransformedFilter& filter, const float* bias, const Array& out) {
  const Tiles tiles(c, x, out.sizes, padding, kSide);
  const int64_t inputs = x.sizes[1];
  const int64_t outputs = out.sizes[1];
  const int64_t height = out.sizes[2];
  const int64_t width = out.sizes[3];
  const Unfolded pixels = pixels_of(out);
  c.parallel_for(tiles.lines(), 1, [&](int64_t begin, int64_t end) {
    const int64_t lines = block_size(end - begin, divide_up(kTilesAtOnce, tiles.across()), 1);
    const Transformed images(kPlaces, lines * tiles.across(), inputs);
    const Transformed responses(kPlaces, lines * tiles.across(), outputs);
    // Whole tiles, of which `kept` picks the pixels that exist.
    const ScratchMatrix band(4 * lines * tiles.across(), outputs);
    const int64_t down = 2 * tiles.across() * band.stride();
    Table kept;
    for (int64_t first = begin; first < end; first += lines, kept.clear()) {
      const int64_t count = std::min(lines, end - first) * tiles.across();
      for (int64_t i = 0; i < count; ++i) {
        transform_channels<of_image, kSide, kSide>(tiles.at(first * tiles.across() + i), inputs,
                                                   images.row(i));
      }
      for (int64_t place = 0; place < kPlaces; ++place) {
        multiply(responses.at(place), images.at(place), filter.at(place),
                 {count, round_up(outputs, kLanes), inputs});
      }
      for (int64_t i = 0; i < count; ++i) {
        float* const corner = band.row(2 * (i + i / tiles.across() * tiles.across()));
        transform_channels<to_response, kSide, 2>(responses.row(i), outputs,
                                                  {corner, down, band.stride()});
      }
      if (bias) add_bias(band, 4 * count, bias, outputs);
      for (int64_t row = 0; row < 2 * count / tiles.across(); ++row) {
        if ((2 * first + row) % (2 * tiles.down()) >= height) continue;
        for (int64_t j = 0; j < width; ++j) kept.push_back(row * down + j * band.stride());
      }
      const int64_t top = first / tiles.down() * height + first % tiles.down() * 2;
      copy({band.row(0), kept, band.whole().columns},
           pixels.whole().with_rows(top * width, std::ssize(kept)));
    }
  });
}

void find_response(const Convolution& c, const Array& image, const Array& filter, const float* bias,
                   const Array& out) {
  convolve(c, image, c.padding, {Weights(filter, 1), false, c.parallel_for}, bias, out);
}

void find_image(const Convolution& c, const Array& response, const Array& filter, const float* bias,
                const Array& out) {
  const std::array padding{kTaps - 1 - c.padding[0], kTaps - 1 - c.padding[1]};
  convolve(c, response, padding, {Weights(filter, 0), true, c.parallel_for}, bias, out);
}

// Sums over all tiles, for one row of places and some inputs.
void sum_over_tiles(const Tiles& images, const Tiles& responses, int64_t row, Extent inputs,
                    int64_t outputs, const Transformed& sums) {
  const int64_t total = images.lines() * images.across();
  const int64_t depth = block_size(total, kTilesInASum, 1);
  const int64_t channels = inputs.end - inputs.begin;
  const Transformed left(kSide, depth, channels);
  const int64_t stride = spread(Panels::floats_for(depth, outputs));
  const Scratch right(kSide * stride);
  const auto panels = [&](int64_t j) { return Panels{right.data() + j * stride, depth}; };
  for (int64_t first = 0; first < total; first += depth) {
    const int64_t count = std::min(depth, total - first);
    for (int64_t i = 0; i < count; ++i) {
      const Grid to = left.row(i);
      transform_row<of_image, kSide>(
          images.at(first + i, inputs.begin), kImageRows[row], channels,
          [&](int64_t channel) { return to.data + channel; }, to.across);
      transform_row<of_response, 2>(
          responses.at(first + i), kResponseRows[row], outputs,
          [&](int64_t channel) { return panels(0).at(i, channel); }, stride);
    }
    for (int64_t j = 0; j < kSide; ++j) {
      multiply(sums.at(row * kSide + j).from(inputs.begin), left.at(j).transposed(), panels(j),
               {channels, round_up(outputs, kLanes), count}, /*accumulates=*/first > 0);
    }
  }
}

void find_filter(const Convolution& c, const Array& image, const Array& response,
                 const Array& out) {
  const Tiles images(c, image, response.sizes, c.padding, kSide);
  const Tiles responses(c, response, response.sizes, std::array<int64_t, 2>{}, 2);
  const Weights weights(out, 1);
  const Matrix all = weights.matrix.whole();
  const Transformed sums(kPlaces, weights.inputs, all.width());
  const int64_t channels = block_size(weights.inputs, 128, kLineFloats);
  c.parallel_for(kSide * divide_up(weights.inputs, channels), 1, [&](int64_t begin, int64_t end) {
    const int64_t blocks = divide_up(weights.inputs, channels);
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t first = unit % blocks * channels;
      sum_over_tiles(images, responses, unit / blocks,
                     {first, std::min(first + channels, weights.inputs)}, all.width(), sums);
    }
  });
  c.parallel_for(divide_up(all.width(), kLineFloats), 1, [&](int64_t begin, int64_t end) {
    const ScratchMatrix some(all.height(), kLineFloats, kLineFloats);
    for (int64_t first = begin * kLineFloats; first < end * kLineFloats; first += kLineFloats) {
      const Matrix columns = all.with_columns(first, std::min(kLineFloats, all.width() - first));
      for (int64_t input = 0; input < weights.inputs; ++input) {
        transform_channels<to_filter, kSide, kTaps>(sums.row(input, first), columns.width(),
                                                    weights.taps_in(some, input));
      }
      copy(some.like(columns), columns);
    }
  });
}

}  // namespace

const Convolution::Method kByWinograd{find_response, find_image, find_filter};

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
