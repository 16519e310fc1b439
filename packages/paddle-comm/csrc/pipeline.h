// Streams a tensor of any size through the tracks of an `Exchange`, in chunks.
#pragma once

#include <algorithm>
#include <type_traits>

#include "exchange.h"

namespace paddle_comm {

// A range of a tensor's bytes, which may be empty.
struct Chunk {
  size_t at = 0, bytes = 0;
};

struct NoReply {};

// Sends `total` bytes in chunks of `chunk_bytes`, and keeps one chunk under way on each track.
//
// `turn(track, arrived, next)` reads the chunk that has arrived on a track, and writes the next
// one. If a chunk takes two rounds, `reply(track, chunk)` runs between them. No chunk arrives until
// the ranks have agreed on `call`, and they arrive in order.
template <class Turn, class Reply = NoReply>
void stream(Exchange& exchange, const Call& call, size_t total, size_t chunk_bytes, Turn turn,
            Reply reply = {}) {
  const auto chunk = [&](size_t index) {
    const size_t at = std::min(index * chunk_bytes, total);
    return Chunk{at, std::min(total - at, chunk_bytes)};
  };
  const size_t chunks = total <= chunk_bytes ? 1 : (total - 1) / chunk_bytes + 1;
  const size_t tracks = std::min<size_t>(chunks, Exchange::kTracks);

  // A rank that offers shared memory sends no data at first. It starts again if this one does not.
  do turn(exchange.track(0), Chunk{}, chunk(0));
  while (exchange.open(call) > 0);
  for (size_t index = 1; index < tracks; ++index) {
    turn(exchange.track(index), Chunk{}, chunk(index));
    exchange.post(exchange.track(index));
  }

  for (size_t first = 0; first < chunks; first += tracks) {
    const size_t end = std::min(first + tracks, chunks);
    if constexpr (!std::is_same_v<Reply, NoReply>) {
      for (size_t index = first; index < end; ++index) {
        Track& track = exchange.track(index - first);
        exchange.await(track);
        reply(track, chunk(index));
        exchange.post(track);
      }
    }
    for (size_t index = first; index < end; ++index) {
      Track& track = exchange.track(index - first);
      exchange.await(track);
      turn(track, chunk(index), chunk(index + tracks));
      if (index + tracks < chunks) exchange.post(track);
    }
  }
}

}  // namespace paddle_comm
