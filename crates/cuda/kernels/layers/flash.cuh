// What flash attention's kernels (Dao, 2023) share. A block owns some queries or keys, and the others pass by.
//
// Note: variants. A kernel is compiled for one form of attention, whose constants the host chooses and declares:
//   TYPE, SIZE, VALUE_SIZE   a half type, and the heads' sizes, which are multiples of 8
//   CAUSAL, CAPS, DROPS      whether it is causal, has a cap, and has dropout
//   CACHED                   whether a table gives each key's row
//   OWNS_KEYS                whether a block owns keys or queries
//   ROWS, PASSING            the rows that a block owns, and those that pass at a time
//   WIDTH, VALUE_WIDTH       the panels' widths, with zeros after the heads
//   SHARES, THREADS          see below
//
// Note: shares. A thread's registers hold the sums of about 256 columns, so wider results are cut into shares. Each
// share has warps of its own, which compute the same scores as the others. Shares that do not fit in one block's
// threads are spread over `blockIdx.y`.
#pragma once
#include "attention.cuh"
#include "warpgroup.cuh"

constexpr bool HOPPER = HAS_WGMMA && !DROPS && ROWS >= TILE;
// The rows that a share's warps take side by side.
constexpr int HEIGHT = ROWS < THREADS / 2 ? ROWS : THREADS / 2;

template <int COLUMNS> using OwnSums = TileSums<ROWS / HEIGHT, COLUMNS / 8, HOPPER, HEIGHT>;

DEVICE int share_index() { return SHARES == 1 ? 0 : (blockIdx.y * THREADS + threadIdx.x) / (2 * HEIGHT); }

// A panel whose rows are heads of COLUMNS.
template <int COLUMNS, int PADDED> struct Heads : Panel<PADDED> {
  static constexpr int DEPTH = (COLUMNS + 15) / 16 * 16, SHARE = SHARES == 1 && !HOPPER ? DEPTH : PADDED / SHARES;

  DEVICE Heads(u16* data) : Panel<PADDED>{data} {}

  // Starts to copy from row `first` on of a tensor with `heads` heads, and zeros after `rows` rows.
  template <int COUNT> DEVICE void fill(Array source, i64 first, int heads, int rows) const {
    this->template fetch<COUNT, THREADS>(&at<u16>(source, first * COLUMNS), (i64)heads * COLUMNS, rows, COLUMNS);
  }

  // The same for one head of these `places` among a cache's rows.
  template <int COUNT> DEVICE void gather(Array cache, const int* places, int head, int heads, int rows) const {
    const u16* source = &at<u16>(cache, head * COLUMNS);
    this->template fetch<COUNT, THREADS, true>(source, (i64)heads * COLUMNS, rows, COLUMNS, places);
  }

  DEVICE Panel<PADDED> share() const { return this->beyond(share_index() * SHARE); }

  // Writes this share's columns of a result, by way of the panel.
  DEVICE void write(const OwnSums<SHARE>& sums, Array result, i64 first, int heads, int rows, float factor = 1) const {
    const int column = share_index() * SHARE;
    u16* target = &at<u16>(result, first * COLUMNS + column);
    sums.template store<TYPE>(share(), target, (i64)heads * COLUMNS, rows, factor, COLUMNS - column);
  }
};

// The rows that give scores (q or k), and those that are weighted (v, or the output's gradient).
using Scoring = Heads<SIZE, WIDTH>;
using Valued = Heads<VALUE_SIZE, VALUE_WIDTH>;

template <int COUNT> struct Side {
  static constexpr int ELEMENTS = COUNT * (WIDTH + VALUE_WIDTH);
  Scoring scoring;
  Valued valued;

  DEVICE Side(u16* data) : scoring(data), valued(data + COUNT * WIDTH) {}

  DEVICE void fill(Array first, Array second, i64 row, int heads, int rows) const {
    scoring.template fill<COUNT>(first, row, heads, rows);
    valued.template fill<COUNT>(second, row, heads, rows);
  }
  DEVICE void gather(Array first, Array second, const int* places, int head, int heads, int rows) const {
    scoring.template gather<COUNT>(first, places, head, heads, rows);
    valued.template gather<COUNT>(second, places, head, heads, rows);
  }
};

// Which keys the queries see.
struct Mask {
  const Attention& a;
  int end;

  // A causal mask hides the keys from `end` on anyway. A block's own keys beyond it are dropped later.
  DEVICE int last_key(int position) const {
    return CAUSAL ? position : OWNS_KEYS ? position + a.lookahead : least(position + a.lookahead, end - 1);
  }
  DEVICE bool shows(int position, int key) const { return key <= last_key(position) && key > position - a.window; }
  // To all of a turn's queries, all its keys. These are the first of each.
  DEVICE bool shows_all(int position, int key) const {
    constexpr int QUERIES = OWNS_KEYS ? PASSING : ROWS, KEYS = OWNS_KEYS ? ROWS : PASSING;
    return key + KEYS - 1 <= last_key(position) && key > position + QUERIES - 1 - a.window;
  }
};

// Turns a query and key's product into their score.
struct Cap {
  float scale, limit, reciprocal;

  DEVICE Cap(const Attention& a) : scale(a.scale), limit(a.softcap), reciprocal(CAPS ? 1 / a.softcap : 0) {}

  DEVICE float score(float product) const { return limit * tanhf(product * scale * reciprocal); }
  // The derivative by the scaled product. It is 0 for a hidden key, whose score is -∞.
  DEVICE float slope(float score) const { return fmaxf(0, fmaf(score * reciprocal, -score * reciprocal, 1)); }
};

// The blocks that must fit in a multiprocessor, or 0 to leave that to the compiler.
constexpr int RESIDENT = OWNS_KEYS ? 0 : HOPPER && WIDTH + VALUE_WIDTH == 128 && CAUSAL && !CAPS ? 4 : 1;
