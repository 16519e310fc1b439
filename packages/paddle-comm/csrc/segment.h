// Shared memory that has no name in any file system, so it is gone with its last process.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paddle_comm {

constexpr size_t kPageBytes = 4096;

class Segment {
 public:
  // Creates zeroed memory for this process alone.
  explicit Segment(size_t bytes);
  // Creates zeroed memory, all reserved now so that no later access can raise SIGBUS.
  Segment(uint64_t token, size_t bytes);
  // Opens the memory that process `pid` of this user created with `token`, and holds as `fd`.
  Segment(uint64_t token, size_t bytes, int pid, int fd);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  int fd() const { return fd_; }

  // Keeps the memory mapped. No other process can open it through this one afterwards.
  void close_file();
  // Frees the pages, in every process that maps them.
  void discard() const;

  // Marks `rank` as alive with a file lock. The kernel releases the lock however this process ends.
  void mark_alive(int rank) const;
  bool is_alive(int rank) const;

 private:
  // The other constructors delegate to this one, so that the destructor runs if they throw.
  Segment() = default;
  void map(size_t bytes);

  size_t bytes_ = 0;
  int fd_ = -1;
  std::byte* data_ = nullptr;
};

// Detects a dying process early. Such a process frees its memory before it releases its locks, and
// freeing a large model takes seconds.
bool is_exiting(int pid);

}  // namespace paddle_comm
