#pragma once

// How an array is divided among devices, and how Shardy is told.

#include <span>
#include <string>
#include <vector>

#include "instep/hlo/builder.h"

namespace instep::hlo {

// Devices on a grid whose sizes are primes. So meshes such as 2 x 4 and 8 are the same one, and
// Shardy, which propagates within one mesh only, never has to split an axis.
struct DeviceMesh {
  // For a grid of any sizes. Equal ones have one address.
  static const DeviceMesh* of(const Shape& grid, const Shape& devices);

  Shape sizes;
  // In row-major order.
  Shape devices;
  std::string syntax;
};

// Equal ones have one address, and last as long as the process.
class Sharding {
 public:
  // Every device has all of it.
  static const Sharding* whole();
  // `axes` has, for each dimension, the axes of that grid that divide it, the slowest first.
  static const Sharding* on(const Shape& grid, const Shape& devices, const std::vector<Dims>& axes);
  static const Sharding* on(const DeviceMesh* mesh, std::vector<Dims> axes);
  // Each device has an array of its own. Programs hold those stacked, in the mesh's order.
  static const Sharding* manual(const DeviceMesh* mesh);
  // From XLA's form: a grid of `devices` with a dimension for each of the array's, and then any for
  // copies. It lies on the first of `meshes` that can describe it, or else on a new one.
  static const Sharding* of_tiles(const Shape& grid, const Shape& devices, int64_t rank,
                                  std::span<const DeviceMesh* const> meshes);

  // Null if it is whole.
  const DeviceMesh* mesh() const { return mesh_; }
  bool is_whole() const { return mesh_ == nullptr; }
  bool is_manual() const { return is_manual_; }
  // The same in every process.
  uint64_t digest() const { return digest_; }

  // The same division, on a mesh whose devices are in the order of their numbers.
  const Sharding* in_order() const;
  // With `numbers[d]` in place of each device d.
  const Sharding* renumbered(const Shape& numbers) const;

  // These describe the array as programs hold it.
  const Dims& axes(int64_t dim) const;
  int64_t tiles(int64_t dim) const;
  int64_t part_count() const;
  // Stacked if it is manual, and otherwise padded so that its parts are equal.
  Type held(Type type) const;
  // Each device's. `type` need not be padded.
  Type part(Type type) const;
  // Which part a device has, along each dimension.
  Shape tile_of(int64_t device, int64_t rank) const;

  // All between the brackets of #sdy.sharding<>. A whole one is put on `mesh`, if that is given.
  std::string syntax(int64_t rank, const DeviceMesh* mesh = nullptr) const;

 private:
  static const Sharding* intern(const DeviceMesh* mesh, std::vector<Dims> axes, bool is_manual);

  const DeviceMesh* mesh_ = nullptr;
  // Without the undivided dimensions at the end.
  std::vector<Dims> axes_;
  bool is_manual_ = false;
  uint64_t digest_ = 0;
};

using Shardings = std::vector<const Sharding*>;

// `x`, which the partitioner must divide in this way.
Value constrained(Value x, const Sharding* sharding);
// With zeros after its elements, and without them again.
Value padded_to(Value x, const Shape& shape);
Value cut_to(Value x, const Shape& shape);

// Runs `body` on each device, with its parts of the operands, which must divide evenly. What it
// returns are its parts of the results.
Values on_each_device(const DeviceMesh& mesh, const Values& operands, const Shardings& of_operands,
                      const Shardings& of_results, const Builder::Body& body);

}  // namespace instep::hlo
