#include "ops/cpu/simd/entries.hpp"
#include "ops/cpu/simd/math.hpp"
#include "ops/cpu/simd/shuffles.hpp"
#include "ops/cpu/simd/tiles.hpp"

// The gated delta rule in its chunked form. With S the state before a chunk, its tokens write
//   U = (1 + A)^-1 beta (V - into K S),  where A = beta (K K.T * between), below the diagonal,
// and return O = into Q S + (Q K.T * between) U. The next state is across S + (out_of K).T U.
// The four lower-case factors are decays. All buffers have zeros up to a whole vector and chunk.
namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

constexpr int64_t chunk = 32;  // a longer one costs more within it than it saves between them
constexpr float norm_epsilon = 1e-6F;

struct Buffer {
  float* data;
  int64_t rows;
  int64_t columns;  // whole vectors, and also the stride

  float* operator[](int64_t row) const { return data + row * columns; }
  Matrix plain() const { return {data, columns, 1}; }
  Matrix transposed() const { return {data, 1, columns}; }
  void clear() const { __builtin_memset(data, 0, rows * columns * sizeof(float)); }
  const Buffer& transpose(const Buffer& from) const {
    pack_transposed({data, columns}, {from.data, from.columns}, from.rows, from.columns);
    return *this;
  }
  /// Sets each vector to value(row, column).
  template <class Value>
  [[gnu::always_inline]] void set(Value value) const {
    const Buffer self = *this;
    for (int64_t row = 0; row < self.rows; ++row) {
      for (int64_t at = 0; at < self.columns; at += lanes) store(self[row] + at, value(row, at));
    }
  }
  Floats at(int64_t row, int64_t column) const { return load((*this)[row] + column); }

  void assign(Matrix a, const Buffer& b) const { product(a, b, {}); }
  void add(Matrix a, const Buffer& b) const { product(a, b, {data, columns}); }
  void product(Matrix a, const Buffer& b, ConstRows addend) const {
    multiply_tiles({{data, columns}, a, b.plain(), addend, rows, columns, b.rows});
  }
};

float row_dot(const Buffer& x, const Buffer& y, int64_t row) {
  return dot(x[row], y[row], x.columns);
}

/// Hands out scratch memory, or without any only counts it.
struct Arena {
  float* start;
  int64_t used = 0;

  Buffer take(int64_t rows, int64_t columns) {
    used += rows * columns;
    return {start == nullptr ? nullptr : start + used - rows * columns, rows, columns};
  }
};

/// One chunk of one value head at a time.
class Chunk {
 public:
  Chunk(const DeltaShape& shape, Arena& arena)
      : shape_(shape),
        keys(round_up(shape.key_width, lanes)),
        values(round_up(shape.value_width, lanes)),
        scale(1 / __builtin_sqrtf(static_cast<float>(shape.key_width))),
        q(arena.take(chunk, keys)),
        k(arena.take(chunk, keys)),
        k_transposed(arena.take(keys, chunk)),
        v(arena.take(chunk, values)),
        between(arena.take(chunk, chunk)),
        similar(arena.take(chunk, chunk)),
        inverse(arena.take(chunk, chunk)),
        scores(arena.take(chunk, chunk)),
        recalled(arena.take(chunk, values)),
        written(arena.take(chunk, values)),
        spare(arena.take(chunk, values)) {}

  /// Loads the tokens from `first` on, and computes U.
  void start(const DeltaHeads& x, int64_t head, int64_t first, const Buffer& state) {
    count = smaller(chunk, shape_.tokens - first);
    load_unit(k, key_factor, x.key, first, 1);
    load_rows(v, {x.value.data + head * shape_.value_width, x.value.stride}, first);
    load_decays(x, head, first);
    similar.assign(k.plain(), k_transposed.transpose(k));
    similar.set([&](int64_t row, int64_t at) {
      const Floats decayed = similar.at(row, at) * between.at(row, at);
      return lane_numbers() < static_cast<int>(row - at) ? decayed : Floats{};
    });
    invert();
    recalled.assign(k.plain(), state);
    spare.set([&](int64_t row, int64_t at) { return beta[row] * surprise(row, at); });
    written.assign(inverse.plain(), spare);
  }

  void load_queries(const DeltaHeads& x, int64_t first) {
    load_unit(q, query_factor, x.query, first, scale);
    scores.assign(q.plain(), k_transposed);
    scores.set([&](int64_t row, int64_t at) { return scores.at(row, at) * between.at(row, at); });
  }

  /// `next` may be `state`.
  void advance(const Buffer& state, const Buffer& next) const {
    spare.set([&](int64_t row, int64_t at) { return out_of[row] * written.at(row, at); });
    next.set([&](int64_t row, int64_t at) { return across * state.at(row, at); });
    next.add(k_transposed.plain(), spare);
  }

  Floats surprise(int64_t row, int64_t at) const {
    return v.at(row, at) - into[row] * recalled.at(row, at);
  }

  void load_rows(const Buffer& to, ConstRows from, int64_t first) const {
    if (count < chunk) to.clear();
    pack({to.data, to.columns}, {from.data + first * from.stride, from.stride}, count,
         shape_.value_width);
  }
  void store_rows(Rows to, int64_t first, const Buffer& from) const {
    for (int64_t row = 0; row < count; ++row) {
      scale_and_add(to.data + (first + row) * to.stride, from[row], 1, nullptr, shape_.value_width);
    }
  }

 private:
  void load_unit(const Buffer& to, float* factors, Rows from, int64_t first, float length) const {
    if (count < chunk) to.clear();
    for (int64_t row = 0; row < count; ++row) {
      const float* x = from.data + (first + row) * from.stride;
      factors[row] = 1 / __builtin_sqrtf(dot(x, x, shape_.key_width) + norm_epsilon);
      pack({to[row], 0}, {x, 0}, 1, shape_.key_width, factors[row] * length);
    }
  }

  // A decay between two tokens is a product of theirs, which unlike a difference of running sums
  // loses nothing after a strong one.
  void load_decays(const DeltaHeads& x, int64_t head, int64_t first) {
    float decay[chunk];
    for (int64_t row = 0; row < chunk; ++row) {
      const bool real = row < count;
      decay[row] = real ? x.log_decay.data[(first + row) * x.log_decay.stride + head] : 0;
      beta[row] = real ? x.beta.data[(first + row) * x.beta.stride + head] : 0;
    }
    for (int64_t at = 0; at < chunk; at += lanes) store(decay + at, exponential(load(decay + at)));
    between.set([&](int64_t row, int64_t at) {
      const Floats earlier = row > 0 ? flushed(between.at(row - 1, at) * decay[row]) : Floats{};
      return lane_numbers() == static_cast<int>(row - at) ? broadcast(1) : earlier;
    });
    for (int64_t row = 0; row < chunk; ++row) {
      into[row] = flushed(broadcast(between[row][0] * decay[0]))[0];
      out_of[row] = between[chunk - 1][row];
    }
    across = into[chunk - 1];
  }

  /// Products of such small factors would be subnormal, which is slow.
  static Floats flushed(Floats x) { return absolute(x) < 1e-15F ? Floats{} : x; }

  void invert() const {
    for (int64_t row = 0; row < chunk; ++row) {
      Floats sums[chunk / lanes] = {};
      for (int64_t earlier = 0; earlier < row; ++earlier) {
#pragma GCC unroll 8
        for (int64_t at = 0; at < chunk; at += lanes) {
          sums[at / lanes] += similar[row][earlier] * inverse.at(earlier, at);
        }
      }
#pragma GCC unroll 8
      for (int64_t at = 0; at < chunk; at += lanes) {
        store(inverse[row] + at, flushed(-beta[row] * sums[at / lanes]));
      }
      inverse[row][row] = 1;
    }
  }

  DeltaShape shape_;

 public:
  int64_t keys;  // the two widths, in whole vectors
  int64_t values;
  float scale;
  Buffer q;
  Buffer k;
  Buffer k_transposed;
  Buffer v;
  Buffer between;
  Buffer similar;  // A, before beta
  Buffer inverse;
  Buffer scores;
  Buffer recalled;  // K S
  Buffer written;   // U
  Buffer spare;
  int64_t count = 0;
  float query_factor[chunk] = {};
  float key_factor[chunk] = {};
  float beta[chunk] = {};
  float into[chunk] = {};
  float out_of[chunk] = {};
  float across = 0;
};

/// The gradients of a Chunk. It keeps the state before every chunk, and that state's gradient.
class ChunkBackward {
 public:
  ChunkBackward(const DeltaShape& shape, Arena& arena)
      : shape_(shape),
        c_(shape, arena),
        states_(arena.take(divide_up(shape.tokens, chunk) * c_.keys, c_.values)),
        of_state_(arena.take(c_.keys, c_.values)),
        flipped_(arena.take(c_.values, c_.keys)),
        written_transposed_(arena.take(c_.values, chunk)),
        of_output_(arena.take(chunk, c_.values)),
        of_right_(arena.take(chunk, c_.values)),
        of_system_(arena.take(chunk, chunk)),
        of_scores_(arena.take(chunk, chunk)),
        square_(arena.take(chunk, chunk)),
        of_q_(arena.take(chunk, c_.keys)),
        of_k_(arena.take(chunk, c_.keys)) {}

  void run(const DeltaHeads& x, int64_t head, ConstRows of_output, const DeltaHeads& of) {
    const int64_t last = divide_up(shape_.tokens, chunk) - 1;
    state(0).clear();
    for (int64_t index = 0; index < last; ++index) {
      c_.start(x, head, index * chunk, state(index));
      c_.advance(state(index), state(index + 1));
    }
    of_state_.clear();
    for (int64_t index = last; index >= 0; --index) {
      const int64_t first = index * chunk;
      c_.start(x, head, first, state(index));
      c_.load_queries(x, first);
      c_.load_rows(of_output_, of_output, first);
      through_writes(state(index));
      within_chunk();
      through_reads(state(index));
      write(of, head, first);
    }
  }

 private:
  Buffer state(int64_t index) const { return {states_[index * c_.keys], c_.keys, c_.values}; }

  /// From the next state and the output, to the right side of the triangular system.
  void through_writes(const Buffer& before) {
    const Buffer& of_written = c_.spare;
    of_written.assign(c_.k.plain(), of_state_);
    float of_last = c_.across * dot(of_state_.data, before.data, c_.keys * c_.values);
    for (int64_t row = 0; row < chunk; ++row) {
      of_total_[row] = -c_.out_of[row] * row_dot(of_written, c_.written, row);
      of_last -= of_total_[row];
    }
    of_total_[chunk - 1] += of_last;
    of_written.set(
        [&](int64_t row, int64_t at) { return c_.out_of[row] * of_written.at(row, at); });
    of_written.add(c_.scores.transposed(), of_output_);
    of_right_.assign(c_.inverse.transposed(), of_written);
    of_k_.assign(c_.written.plain(), flipped_.transpose(of_state_));
    of_k_.set([&](int64_t row, int64_t at) { return c_.out_of[row] * of_k_.at(row, at); });
  }

  /// Through the two matrices of a token against a token.
  void within_chunk() {
    written_transposed_.transpose(c_.written);
    of_system_.assign(of_right_.plain(), written_transposed_);  // negated
    of_scores_.assign(of_output_.plain(), written_transposed_);
    square_.set([&](int64_t row, int64_t at) {
      return of_scores_.at(row, at) * c_.scores.at(row, at) -
             c_.beta[row] * of_system_.at(row, at) * c_.similar.at(row, at);
    });
    for (int64_t row = 0; row < chunk; ++row) {
      of_beta_[row] = -row_dot(of_system_, c_.similar, row);
      square_[row][row] = 0;  // it would be added and taken away
      Floats sum{};
      for (int64_t at = 0; at < chunk; at += lanes) {
        sum += square_.at(row, at);
        store(of_total_ + at, load(of_total_ + at) - square_.at(row, at));
      }
      of_total_[row] += sum_of(sum);
    }
    of_scores_.set(
        [&](int64_t row, int64_t at) { return of_scores_.at(row, at) * c_.between.at(row, at); });
    of_system_.set([&](int64_t row, int64_t at) {
      const Floats of_product = -c_.beta[row] * of_system_.at(row, at) * c_.between.at(row, at);
      return lane_numbers() < static_cast<int>(row - at) ? of_product : Floats{};
    });
    square_.transpose(of_system_);
    square_.set(
        [&](int64_t row, int64_t at) { return square_.at(row, at) + of_system_.at(row, at); });
    of_k_.add(square_.plain(), c_.k);
    of_k_.add(of_scores_.transposed(), c_.q);
  }

  /// Through what the queries and the keys read of the state. It leaves V's gradient in
  /// `of_right_`.
  void through_reads(const Buffer& before) {
    const Buffer& of_recalled = c_.spare;
    of_recalled.set([&](int64_t row, int64_t at) { return c_.surprise(row, at); });
    for (int64_t row = 0; row < chunk; ++row) of_beta_[row] += row_dot(of_right_, of_recalled, row);
    of_right_.set([&](int64_t row, int64_t at) { return c_.beta[row] * of_right_.at(row, at); });
    of_recalled.set([&](int64_t row, int64_t at) { return -c_.into[row] * of_right_.at(row, at); });
    of_output_.set([&](int64_t row, int64_t at) { return c_.into[row] * of_output_.at(row, at); });
    of_q_.assign(of_output_.plain(), flipped_.transpose(before));
    of_k_.add(of_recalled.plain(), flipped_);
    for (int64_t row = 0; row < chunk; ++row) {
      of_total_[row] += row_dot(of_q_, c_.q, row) + row_dot(of_recalled, c_.recalled, row);
    }
    of_q_.add(of_scores_.plain(), c_.k);
    of_state_.set([&](int64_t row, int64_t at) { return c_.across * of_state_.at(row, at); });
    of_state_.add(c_.q.transposed(), of_output_);
    of_state_.add(c_.k_transposed.plain(), of_recalled);
  }

  void write(const DeltaHeads& of, int64_t head, int64_t first) const {
    c_.store_rows({of.value.data + head * shape_.value_width, of.value.stride}, first, of_right_);
    float later = 0;
    for (int64_t row = chunk - 1; row >= 0; --row) {
      later += of_total_[row];
      if (row >= c_.count) continue;
      const int64_t token = first + row;
      of.log_decay.data[token * of.log_decay.stride + head] = later;
      of.beta.data[token * of.beta.stride + head] = of_beta_[row];
      // The value heads of one key head add up.
      const auto before_unit = [&](Rows to, const Buffer& unit, const Buffer& gradient,
                                   float factor, float length) {
        float* out = to.data + token * to.stride;
        const float along = row_dot(unit, gradient, row) / length;
        scale_and_add(out, gradient[row], factor * length, head > 0 ? out : nullptr,
                      shape_.key_width);
        scale_and_add(out, unit[row], -factor * along, out, shape_.key_width);
      };
      before_unit(of.query, c_.q, of_q_, c_.query_factor[row], c_.scale);
      before_unit(of.key, c_.k, of_k_, c_.key_factor[row], 1);
    }
  }

  DeltaShape shape_;
  Chunk c_;
  Buffer states_;
  Buffer of_state_;
  Buffer flipped_;  // a state or its gradient, transposed
  Buffer written_transposed_;
  Buffer of_output_;
  Buffer of_right_;
  Buffer of_system_;
  Buffer of_scores_;
  Buffer square_;
  Buffer of_q_;
  Buffer of_k_;
  float of_total_[chunk] = {};  // of the running sum of the log decays
  float of_beta_[chunk] = {};
};

}  // namespace

int64_t delta_scratch_floats(const DeltaShape& shape) {
  Arena counter{nullptr};
  const ChunkBackward largest(shape, counter);
  return counter.used;
}

void gated_delta(const DeltaShape& shape, const DeltaHeads& x, Rows output, float* states,
                 float* scratch) {
  Arena arena{scratch};
  Chunk c(shape, arena);
  const Buffer state = arena.take(c.keys, c.values);
  const int64_t width = shape.value_width;
  for (int64_t head = 0; head < shape.value_heads; ++head) {
    float* kept = states == nullptr ? nullptr : states + head * shape.key_width * width;
    state.clear();
    if (kept != nullptr) pack({state.data, state.columns}, {kept, width}, shape.key_width, width);
    for (int64_t first = 0; first < shape.tokens; first += chunk) {
      c.start(x, head, first, state);
      c.load_queries(x, first);
      const Buffer& out = c.spare;
      out.assign(c.q.plain(), state);
      out.set([&](int64_t row, int64_t at) { return c.into[row] * out.at(row, at); });
      out.add(c.scores.plain(), c.written);
      c.store_rows({output.data + head * width, output.stride}, first, out);
      c.advance(state, state);
    }
    for (int64_t row = 0; kept != nullptr && row < shape.key_width; ++row) {
      scale_and_add(kept + row * width, state[row], 1, nullptr, width);
    }
  }
}

void gated_delta_backward(const DeltaShape& shape, const DeltaHeads& x, ConstRows of_output,
                          const DeltaHeads& gradients, float* scratch) {
  if (shape.tokens == 0) return;
  Arena arena{scratch};
  ChunkBackward backward(shape, arena);
  for (int64_t head = 0; head < shape.value_heads; ++head) {
    backward.run(x, head, {of_output.data + head * shape.value_width, of_output.stride}, gradients);
  }
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
