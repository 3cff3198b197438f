#pragma once

#include <cstdint>
#include <vector>

#include "base/range.hpp"
#include "store/tensor_source.hpp"

// Where a worker's slice of a parameter lies in the whole.
namespace actorpp {

/// Values that start at element `first` of the whole tensor. With one dimension they are a flat
/// run; with two, a rectangle of the whole, seen as a matrix with its last dimension for columns.
struct Patch {
  int64_t first = 0;
  at::Tensor values;
};

/// Whether it is a shard of a matrix's columns.
bool has_rectangles(const ParameterSpec& parameter);

/// Views that cover the slice's values.
std::vector<Patch> patches_of(const TensorSlice& slice);

/// Copies the slice to its place in the flat whole.
void scatter_into_whole(const TensorSlice& slice, const at::Tensor& whole);

/// The reverse.
void gather_from_whole(const TensorSlice& slice, const at::Tensor& whole);

struct Rectangle {
  Range rows;
  Range columns;
};

/// A flat run in a matrix of `width` columns: the end of a row, whole rows, the start of a row.
std::vector<Rectangle> rectangles_of(Range run, int64_t width);

/// Its count is zero if they do not meet.
Range overlap(Range one, Range other);

}  // namespace actorpp
