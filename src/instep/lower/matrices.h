#pragma once

// For batches of matrices, which are the last two dimensions.

#include "instep/lower/lowering.h"

namespace instep::lower {

Value turned(Value x);
// Each element's row, and its column. They broadcast against `x`.
Value row_numbers(Value x);
Value column_numbers(Value x);
// These keep the rank. The index is a scalar.
Value row_at(Value x, Value index);
Value column_at(Value x, Value index);
Value sum_of_rows(Value x);

Shape batch_of(Value x);
Shape with_sides(Shape batch, int64_t rows, int64_t columns);
Value diagonal_of(Value x);
Value identity(DType dtype, const Shape& shape);
// Zeros above the diagonal, or below it.
Value lower_triangle(Value x);
Value upper_triangle(Value x);

// Gives both the same batch.
void broadcast_batches(Value& a, Value& b);
// Matrices of float32 or float64.
void require_matrices(const Values& all);
// Stores it as LAPACK does.
Value by_columns(Value x);

// The x with a @ x = b. It reads one triangle of `a`.
Value solve_triangular(Value a, Value b, bool is_upper, bool has_unit_diagonal = false);

}  // namespace instep::lower
