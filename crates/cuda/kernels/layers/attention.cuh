// What all attention kernels are told. A block has one head of one tile: a run of a document's queries or keys.
#pragma once
#include "array.cuh"
#include "random.cuh"

struct Tile {
  // The document's first rows in the tensors, and its sizes.
  i64 query_start, key_start;
  int queries, keys;
  // The tile's first query or key within the document.
  int first;
  int unused;

  // A document's queries are its last positions.
  DEVICE int offset() const { return keys - queries; }
};

struct Attention {
  Array q, k, v;
  const Tile* tiles;
  // Each key's row in `k` and `v`, or null unless those are a cache.
  const int* cache_rows;
  // [tokens, heads], or null without dropout.
  const Stream* streams;
  Dropout dropout;
  int heads, key_heads, size, window;
  float scale;
  // A query sees `lookahead` positions after its own. A `softcap` of 0 is none.
  int value_size, lookahead;
  float softcap;

  DEVICE int group() const { return heads / key_heads; }

  // Rows of [tokens, heads] and of [keys, key heads].
  DEVICE i64 query_row(const Tile& tile, int query, int head) const {
    return (tile.query_start + query) * heads + head;
  }
  DEVICE i64 key_row(const Tile& tile, int key, int key_head) const {
    return (tile.key_start + key) * key_heads + key_head;
  }
  // The same for a forward pass, whose keys may lie in a cache.
  DEVICE i64 stored_row(const Tile& tile, int key, int key_head) const {
    return cache_rows ? (i64)cache_rows[tile.key_start + key] * key_heads + key_head : key_row(tile, key, key_head);
  }

  // The keys that `count` queries from `first` on see, and the queries that see `count` keys.
  struct Range {
    int start, end;
  };
  DEVICE Range keys_of(const Tile& tile, int first, int count) const {
    return {most(0, first + tile.offset() - window + 1), least(tile.keys, first + count + tile.offset() + lookahead)};
  }
  DEVICE Range queries_of(const Tile& tile, int first, int count) const {
    return {most(0, first - tile.offset() - lookahead),
            least(tile.queries, first + count - 1 + window - tile.offset())};
  }

  // Queries beyond the document's end are computed too, and dropped later.
  DEVICE float kept(const Tile& tile, int query, int head, int key) const {
    return dropout.factor(streams[query_row(tile, least(query, tile.queries - 1), head)], key);
  }
};

// A softmax's logarithmic denominator, and out · dout less that logarithm's gradient.
struct __align__(8) Statistics {
  float log_sum, delta;
};

struct Gradients {
  Array out, dout, dq, dk, dv;
  // The second may be null.
  const float *log_sums, *dlog_sums;
  // [heads, tokens], so that a tile's are neighbours. The queries' pass writes them for the keys' pass.
  Statistics* statistics;
  i64 tokens;

  // For a row of [tokens, heads], given its out · dout.
  DEVICE Statistics work_out(i64 row, float product) const {
    return {log_sums[row], dlog_sums ? product - dlog_sums[row] : product};
  }
  DEVICE Statistics* of(const Tile& tile, int query, int head) const {
    return statistics + head * tokens + tile.query_start + query;
  }
};
