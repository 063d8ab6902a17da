#include "instep/hlo/sharding.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>

#include "instep/base/key.h"
#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"

namespace instep::hlo {
namespace {

std::mutex& sharding_mutex() {
  static auto* mutex = new std::mutex;
  return *mutex;
}

std::string axis_name(int64_t axis) { return text("\"a", axis, '"'); }

Shape prime_factors(int64_t size) {
  Shape primes;
  for (int64_t prime = 2; size > 1; ++prime) {
    for (; size % prime == 0; size /= prime) primes.push_back(prime);
  }
  return primes;
}

Shape place_on(const Shape& grid, const Shape& devices, int64_t device) {
  int64_t index = std::ranges::find(devices, device) - devices.begin();
  Shape place(grid.size());
  for (size_t axis = grid.size(); axis-- > 0; index /= grid[axis]) place[axis] = index % grid[axis];
  return place;
}

// A step along an axis of the mesh shows which dimension it divides, and how slowly.
std::vector<Dims> guess_axes(const DeviceMesh& mesh, const Shape& grid, const Shape& devices,
                             int64_t rank) {
  std::vector<std::multimap<int64_t, int64_t, std::greater<>>> by_stride(rank);
  int64_t step = std::ssize(mesh.devices);
  for (int64_t axis = 0; axis < std::ssize(mesh.sizes); ++axis) {
    step /= mesh.sizes[axis];
    const Shape tile = place_on(grid, devices, mesh.devices[step]);
    const auto dim = std::ranges::find_if(tile, [](int64_t i) { return i > 0; }) - tile.begin();
    if (dim < rank) by_stride[dim].emplace(tile[dim], axis);
  }
  std::vector<Dims> axes;
  for (const auto& found : by_stride) {
    const auto own = std::views::values(found);
    axes.emplace_back(own.begin(), own.end());
  }
  return axes;
}

}  // namespace

const DeviceMesh* DeviceMesh::of(const Shape& grid, const Shape& devices) {
  Shape sizes;
  for (const int64_t size : grid) std::ranges::copy(prime_factors(size), std::back_inserter(sizes));
  static auto* known = new std::map<std::string, DeviceMesh>;
  const std::string axes = join(dim_range(0, std::ssize(sizes)), ", ", [&](int64_t axis) {
    return text(axis_name(axis), "=", sizes[axis]);
  });
  const std::string order =
      std::ranges::is_sorted(devices) ? "" : text(", device_ids=[", join(devices), "]");
  const std::string syntax = text("mesh<[", axes, "]", order, ">");
  const std::scoped_lock lock(sharding_mutex());
  return &known->try_emplace(syntax, DeviceMesh{sizes, devices, syntax}).first->second;
}

const Sharding* Sharding::intern(const DeviceMesh* mesh, std::vector<Dims> axes, bool is_manual) {
  static auto* known = new std::map<std::string, Sharding>;
  while (!axes.empty() && axes.back().empty()) axes.pop_back();
  Sharding made;
  made.mesh_ = axes.empty() ? nullptr : mesh;
  made.axes_ = std::move(axes);
  made.is_manual_ = is_manual;
  std::string identity = text(is_manual, made.syntax(std::ssize(made.axes_)));
  made.digest_ = stable_hash(identity);
  const std::scoped_lock lock(sharding_mutex());
  return &known->try_emplace(std::move(identity), std::move(made)).first->second;
}

const Sharding* Sharding::whole() {
  static const Sharding* const kWhole = intern(nullptr, {}, false);
  return kWhole;
}

const Sharding* Sharding::on(const DeviceMesh* mesh, std::vector<Dims> axes) {
  return intern(mesh, std::move(axes), false);
}

const Sharding* Sharding::on(const Shape& grid, const Shape& devices,
                             const std::vector<Dims>& axes) {
  std::vector<Dims> of_axis;
  for (int64_t first = 0; const int64_t size : grid) {
    of_axis.push_back(dim_range(first, first + std::ssize(prime_factors(size))));
    first += std::ssize(of_axis.back());
  }
  std::vector<Dims> finer;
  for (const Dims& given : axes) {
    Dims& own = finer.emplace_back();
    for (const int64_t axis : given) std::ranges::copy(of_axis.at(axis), std::back_inserter(own));
  }
  return on(DeviceMesh::of(grid, devices), std::move(finer));
}

const Sharding* Sharding::manual(const DeviceMesh* mesh) {
  return intern(mesh, {dim_range(0, std::ssize(mesh->sizes))}, true);
}

const Sharding* Sharding::of_tiles(const Shape& grid, const Shape& devices, int64_t rank,
                                   std::span<const DeviceMesh* const> meshes) {
  if (grid.empty()) return whole();
  for (const DeviceMesh* mesh : meshes) {
    const Sharding* guess = on(mesh, guess_axes(*mesh, grid, devices, rank));
    const bool fits = std::ranges::all_of(devices, [&](int64_t device) {
      return std::ranges::equal(guess->tile_of(device, rank),
                                place_on(grid, devices, device) | std::views::take(rank));
    });
    if (fits) return guess;
  }
  std::vector<Dims> axes;
  for (int64_t dim = 0; dim < rank; ++dim) axes.push_back({dim});
  return on(grid, devices, axes);
}

const Sharding* Sharding::in_order() const {
  return mesh_ ? renumbered(inverse(mesh_->devices)) : this;
}

const Sharding* Sharding::renumbered(const Shape& numbers) const {
  if (!mesh_ || std::ranges::is_sorted(numbers)) return this;
  return intern(DeviceMesh::of(mesh_->sizes, pick(numbers, mesh_->devices)), axes_, is_manual_);
}

const Dims& Sharding::axes(int64_t dim) const {
  static const Dims kNone;
  return dim < std::ssize(axes_) ? axes_[dim] : kNone;
}

int64_t Sharding::tiles(int64_t dim) const {
  int64_t count = 1;
  for (const int64_t axis : axes(dim)) count *= mesh_->sizes[axis];
  return count;
}

int64_t Sharding::part_count() const {
  int64_t count = 1;
  for (int64_t dim = 0; dim < std::ssize(axes_); ++dim) count *= tiles(dim);
  return count;
}

Type Sharding::held(Type type) const {
  if (is_manual_) type.shape.insert(type.shape.begin(), tiles(0));
  type = part(std::move(type));
  for (int64_t dim = 0; dim < type.rank(); ++dim) type.shape[dim] *= tiles(dim);
  return type;
}

Type Sharding::part(Type type) const {
  for (int64_t dim = 0; dim < type.rank(); ++dim)
    type.shape[dim] = (type.shape[dim] + tiles(dim) - 1) / tiles(dim);
  return type;
}

Shape Sharding::tile_of(int64_t device, int64_t rank) const {
  Shape tile(rank, 0);
  if (!mesh_) return tile;
  const Shape place = place_on(mesh_->sizes, mesh_->devices, device);
  for (int64_t dim = 0; dim < rank; ++dim) {
    for (const int64_t axis : axes(dim)) tile[dim] = tile[dim] * mesh_->sizes[axis] + place[axis];
  }
  return tile;
}

std::string Sharding::syntax(int64_t rank, const DeviceMesh* mesh) const {
  if (mesh_) mesh = mesh_;
  return text(mesh ? mesh->syntax : "mesh<[]>", ", [",
              join(dim_range(0, rank), ", ",
                   [&](int64_t dim) { return "{" + join(axes(dim), ", ", axis_name) + "}"; }),
              "]");
}

Value constrained(Value x, const Sharding* sharding) {
  if (x.rank() == 0) return x;
  return x.builder().emit(
      "sdy.sharding_constraint", {x}, {x.type()},
      verbatim(text("sharding = #sdy.sharding<", sharding->syntax(x.rank()), ">")))[0];
}

Value padded_to(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  Shape high = shape;
  for (int64_t dim = 0; dim < x.rank(); ++dim) high[dim] -= x.size(dim);
  return pad(x, scalar_like(x, 0), Shape(shape.size(), 0), high);
}

Value cut_to(Value x, const Shape& shape) {
  return x.shape() == shape ? x : slice(x, Shape(shape.size(), 0), shape);
}

Values on_each_device(const DeviceMesh& mesh, const Values& operands, const Shardings& of_operands,
                      const Shardings& of_results, const Builder::Body& body) {
  Builder& builder = operands.at(0).builder();
  std::vector<Type> parts;
  for (size_t i = 0; i < operands.size(); ++i)
    parts.push_back(of_operands[i]->part(operands[i].type()));
  std::vector<Type> results;
  Block region = builder.region(parts, [&](const Values& own) {
    const Values made = body(own);
    results = types_of(made);
    return made;
  });
  for (size_t i = 0; i < results.size(); ++i) {
    for (int64_t dim = 0; dim < results[i].rank(); ++dim)
      results[i].shape[dim] *= of_results[i]->tiles(dim);
  }
  const auto each = [&](const Shardings& shardings, const std::vector<Type>& types) {
    return text(
        "#sdy.sharding_per_value<[",
        join(dim_range(0, std::ssize(types)), ", ",
             [&](int64_t i) { return "<" + shardings[i]->syntax(types[i].rank(), &mesh) + ">"; }),
        "]>");
  };
  return builder.emit(
      "sdy.manual_computation", operands, results,
      verbatim(text("in_shardings = ", each(of_operands, parts), ", out_shardings = ",
                    each(of_results, results), ", manual_axes = #sdy<manual_axes{",
                    join(dim_range(0, std::ssize(mesh.sizes)), ", ", axis_name), "}>")),
      {std::move(region)});
}

}  // namespace instep::hlo
